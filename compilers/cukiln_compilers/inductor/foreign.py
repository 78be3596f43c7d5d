"""Tells PyTorch's own code from that of the program and its other libraries."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

# PyTorch is built on these, and imports their functions into its modules.
_OWN_PACKAGES = frozenset(
    {
        *("torch", "torchgen", "functorch", "triton", "sympy", "mpmath", "numpy"),
        *("typing_extensions", "cukiln_compilers"),
        *(sys.stdlib_module_names - {"__main__", "unittest"}),  # a mock is the program's
    }
)
_OWN_OPS = frozenset(
    {
        *("aten", "prim", "prims", "rngprims", "inductor", "profiler", "streams"),
        *("mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed"),
    }
)
COLLECTIVE_OPS = frozenset(
    {
        *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
        *("_dtensor", "fsdp", "symm_mem"),
    }
)
PACKAGE = os.path.dirname(torch.__file__) + os.sep
OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_WRAPPERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    functools.partial: lambda each: (each.func, *each.args, *each.keywords.values()),
    functools.partialmethod: lambda each: (each.func, *each.args, *each.keywords.values()),
    functools.cached_property: lambda each: (each.func,),
    type(functools.cache(len)): lambda each: (each.__wrapped__,),
    types.MethodType: lambda each: (each.__func__, each.__self__),
    staticmethod: lambda each: (each.__func__,),
    classmethod: lambda each: (each.__func__,),
    property: lambda each: (each.fget, each.fset),
}


def foreign_code(value: Any, seen: set[int] | None = None) -> str | None:
    """Names the first code that is not PyTorch's, and that calling `value` may lead to.

    Calls that follow each other may share `seen`, to skip what is known to be PyTorch's.
    """
    seen, pending = set() if seen is None else seen, [value]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        if (kind := type(value)) is types.FunctionType:
            seen.add(id(value))
            pending += _cells_of(value) if value.__closure__ else ()
            if value.__code__.co_filename.startswith(PACKAGE) or _is_own_function(value, pending):
                continue
            name = f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
        elif kind in _WRAPPERS:
            pending += _WRAPPERS[kind](value)
            continue
        elif not (callable(value) and (name := _name_if_foreign(value))):
            continue
        seen.clear()  # some of them lead here
        return name
    return None


def is_code(value: Any) -> bool:
    return callable(value) or type(value) in _WRAPPERS


def is_own_class(kind: type) -> bool:
    return _is_own_module(str(kind.__module__))


def namespace_of(op: Any) -> str:
    members = vars(op)
    return str(members.get("_name") or members["_qualified_op_name"]).partition("::")[0]


def is_own_namespace(namespace: str) -> bool:
    return namespace in _OWN_OPS or namespace in COLLECTIVE_OPS


def is_custom_op(value: Any) -> bool:
    return issubclass(type(value), OPS) and not is_own_namespace(namespace_of(value))


def _name_if_foreign(value: Any) -> str:
    """Takes any callable but a function of Python."""
    if (kind := type(value)) is not types.BuiltinFunctionType and not issubclass(kind, type):
        value = kind
    module = value.__module__
    return "" if not module or _is_own_module(str(module)) else f"{module}.{value.__qualname__}"


def _is_own_function(function: types.FunctionType, wrapped: list[Any]) -> bool:
    """Goes by its code and its globals, since a wrapper takes the names of what it wraps."""
    code, members = function.__code__, function.__globals__
    module, file = members.get("__name__", ""), code.co_filename
    if file.startswith("<frozen"):
        return True
    if not file.startswith("<"):
        return _is_own_module(module) and file.startswith(_folder_of(module.partition(".")[0]))
    if module:  # Python generates the methods of named tuples and of data classes
        is_special = code.co_name.startswith("__") and _is_own_module(module)
        return is_special or module.startswith("namedtuple_")
    # Inductor generates the wrappers that cache a method, and the methods of its handler of ops.
    wrapped.append(members.get("fn"))
    return "fn" in members or code.co_names == ("_default",)


@functools.cache
def _is_own_module(module: str) -> bool:
    return module.partition(".")[0] in _OWN_PACKAGES


@functools.cache
def _folder_of(package: str) -> str:
    file = getattr(sys.modules.get(package), "__file__", None) or os.__file__
    return os.path.dirname(file) + os.sep


def _cells_of(function: types.FunctionType) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return found
