"""Notices a program that has changed Triton's back end, which a worker's would then not match."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.nvidia import compiler

_FOLDER = os.path.dirname(triton.__file__) + os.sep
_NATIVE = ("ir", "llvm", "nvidia", "passes")
_STOCK_PACKAGES = (sys.stdlib_module_names - {"unittest", "types", "__main__"}) | {
    *("triton", "nanobind", "pybind11_builtins")
}


def find_patches(backend: Any, hook: object) -> Iterator[str]:
    """Names each thing that is not as Triton made it. `hook` is our own `add_stages`."""
    if type(backend) is not compiler.CUDABackend:
        yield type(backend).__qualname__
    if compiler.CUDABackend.add_stages is not hook:
        yield "add_stages"
    if triton.knobs.runtime.add_stages_inspection_hook:
        yield "add_stages_inspection_hook"
    callbacks = getattr(sys.modules.get("triton._instrumentation"), "_callbacks", None)
    if callbacks or getattr(backend, "instrumentation", None):
        yield "instrumentation"
    yield from (name for name, value in vars(backend).items() if callable(value))
    methods = vars(compiler.CUDABackend) | {"add_stages": getattr(hook, "__wrapped__", None)}
    for members in (vars(compiler), methods, vars(compiler.CUDAOptions)):
        yield from _foreign_in(members)
    for name in _NATIVE:
        if getattr(compiler, name) is not (module := getattr(libtriton, name)):
            yield name
        yield from _replaced_in(module)


def _foreign_in(members: Mapping[str, Any]) -> Iterator[str]:
    return (name for name, value in [*members.items()] if _is_foreign(value))


def _is_foreign(value: Any) -> bool:
    if isinstance(value, staticmethod | classmethod):
        return _is_foreign(value.__func__)
    if isinstance(value, functools.partial):
        return _is_foreign(value.func)
    if hasattr(type(value), "cache_clear"):
        return _is_foreign(value.__wrapped__)
    if isinstance(value, FunctionType):
        # By its file, since functools.wraps lets it claim any module. Dataclasses write "<...>".
        module = value.__globals__.get("__name__") or ""
        is_generated = value.__code__.co_filename.startswith("<") and module.startswith("triton.")
        is_ours = value.__code__.co_filename.startswith(_FOLDER) or is_generated
        return not (is_ours or (_is_stock(module) and not module.startswith("triton")))
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and not _is_stock(kind.__module__)


def _replaced_in(native: Any) -> Iterator[str]:
    for name, value in [*vars(native).items()]:
        if isinstance(value, ModuleType):
            yield from _replaced_in(value)
        elif name.startswith("__") or isinstance(value, type):
            continue
        elif (
            isinstance(value, FunctionType)
            or not _is_stock(type(value).__module__)
            or (callable(value) and getattr(value, "__name__", None) != name)
        ):
            yield name


def _is_stock(module: str) -> bool:
    return module.partition(".")[0] in _STOCK_PACKAGES
