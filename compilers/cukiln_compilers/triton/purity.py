"""Reads the bytecode of the program's functions, to tell what they can change and depend on."""

import builtins
import dis
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import triton
from triton.runtime.jit import ConstexprFunction, JITCallable

_PACKAGES = ("triton", "math")
_PURE_BUILTINS = frozenset(
    {
        *("abs", "all", "any", "bool", "divmod", "enumerate", "float", "hasattr", "int", "len"),
        *("isinstance", "list", "max", "min", "pow", "range", "reversed", "round", "sorted"),
        *("str", "sum", "tuple", "zip", "AssertionError", "TypeError", "ValueError"),
        *("getattr", "map", "RuntimeError", "NotImplementedError"),
    }
)
_EFFECTS = ("IMPORT_", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "DELETE_")


def require_pure(function: Any) -> None:
    """Raises RuntimeError if the program might notice an extra call of it. None is no function."""
    if function is not None and not _is_pure(function, ()):
        raise RuntimeError(f"{function} may not be called before its turn")


def _is_pure(function: Any, callers: tuple[Any, ...]) -> bool:
    """Says whether it changes nothing, and reaches only constants and pure functions."""
    if isinstance(function, ConstexprFunction):
        function = function.fn
    if _is_library(function) or any(function is caller for caller in callers):
        return True
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    for step in _instructions(code):
        sets_outer_name = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if sets_outer_name or step.opname.startswith(_EFFECTS):
            return False
    return all(
        _is_constant(value) or _is_pure(value, (*callers, function)) for value in _reached(function)
    )


def is_hashed_whole(kernel: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Says whether Triton's hash covers all that a kernel reads. It misses a module's attribute."""
    if any(kernel is caller for caller in callers):
        return True
    return all(
        is_hashed_whole(value, (*callers, kernel))
        if isinstance(value, JITCallable)
        else isinstance(value, triton.language.constexpr) or _is_library(value)
        for value in _reached(kernel.fn, with_defaults=False)
    )


def _reached(function: FunctionType, with_defaults: bool = True) -> Iterator[Any]:
    """Yields the values that a function gets from anywhere but its arguments."""
    scope = function.__globals__
    for step in _instructions(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            yield scope[step.argval] if step.argval in scope else getattr(builtins, step.argval, 0)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    if with_defaults:
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)


def _is_constant(value: Any) -> bool:
    if isinstance(value, triton.language.constexpr):
        return _is_constant(value.value)
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str)


def _is_library(value: Any) -> bool:
    """Says whether it is Triton's module, class, function or type, or a pure one of Python's."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PACKAGES
    if isinstance(value, triton.language.dtype):
        return True
    value = getattr(value, "__func__", value)
    if isinstance(value, ConstexprFunction):
        value = value.fn
    if not isinstance(value, type | FunctionType | BuiltinFunctionType):
        return False
    package = (value.__module__ or "").partition(".")[0]
    return package in _PACKAGES or (package == "builtins" and value.__name__ in _PURE_BUILTINS)
