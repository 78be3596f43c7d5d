"""Tells which functions the frontend may call an extra time without the program's noticing."""

import dis
from types import CodeType, ModuleType
from typing import Any

import triton
from triton.runtime.jit import ConstexprFunction

_PACKAGES = ("triton", "builtins", "math")
_PURE_BUILTINS = frozenset(
    {
        *("abs", "all", "any", "bool", "divmod", "enumerate", "float", "int", "isinstance", "len"),
        *("list", "max", "min", "pow", "range", "reversed", "round", "sorted", "str", "sum"),
        *("tuple", "zip", "AssertionError", "NotImplementedError", "TypeError", "ValueError"),
    }
)
_EFFECTS = ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR")


def is_pure(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """A `constexpr_function` of the program's is, if it reads only constants and pure functions."""
    function = getattr(function, "__func__", function)
    if isinstance(function, triton.JITFunction) or _is_in_packages(function, "__module__"):
        return True
    if not isinstance(function, ConstexprFunction) or function.fn.__closure__:
        return False
    if any(function is caller for caller in callers):
        return True
    return _is_pure_code(function.fn.__code__, function.fn.__globals__, (*callers, function))


def _is_pure_code(code: CodeType, scope: dict[str, Any], callers: tuple[Any, ...]) -> bool:
    for step in dis.get_instructions(code):
        if step.opname in _EFFECTS:
            return False
        if isinstance(step.argval, CodeType) and not _is_pure_code(step.argval, scope, callers):
            return False
        if step.opname == "LOAD_GLOBAL" and not _is_harmless(step.argval, scope, callers):
            return False
    return True


def _is_harmless(name: str, scope: dict[str, Any], callers: tuple[Any, ...]) -> bool:
    if name not in scope:
        return name in _PURE_BUILTINS
    if isinstance(value := scope[name], ModuleType):
        return _is_in_packages(value, "__name__")
    if callable(value):
        return is_pure(value, callers)
    return isinstance(value, int | float | str | triton.language.dtype)


def _is_in_packages(value: Any, attribute: str) -> bool:
    # The methods of Python's own types have no module.
    return (getattr(value, attribute, None) or "builtins").partition(".")[0] in _PACKAGES
