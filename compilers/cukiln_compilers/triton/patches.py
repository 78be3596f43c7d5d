"""Notices a program that has changed Triton's back end, which a worker's would then not match.

The back end's functions are compared with the code in its file, which is part of the key. So it
does not matter when one was put in place, or how.
"""

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton
from triton.backends.nvidia import compiler

from cukiln_compilers.toolkit import is_run_replaced
from cukiln_compilers.triton.native_patches import replaced_in
from cukiln_compilers.watch import Rescanned, Watch

FOLDER = os.path.dirname(triton.__file__) + os.sep
_NATIVE = ("ir", "llvm", "nvidia", "passes")
_STOCK_PACKAGES = (sys.stdlib_module_names - {"unittest", "types", "__main__"}) | {"triton"}


def find_patches(backend: Any, hook: object) -> Iterator[str]:
    """Names each thing that is not as Triton made it. `hook` is our own `add_stages`."""
    if type(backend) is not compiler.CUDABackend:
        yield type(backend).__qualname__
    if compiler.CUDABackend.add_stages is not hook:
        yield "add_stages"
    if triton.knobs.runtime.add_stages_inspection_hook:
        yield "add_stages_inspection_hook"
    instrumentation = sys.modules.get("triton._instrumentation")
    if getattr(instrumentation, "_callbacks", None) or getattr(backend, "instrumentation", None):
        yield "instrumentation"
    if is_run_replaced():
        yield "subprocess.run"
    yield from (name for name, value in vars(backend).items() if callable(value))
    yield from _changed_code(hook)()


@functools.lru_cache(maxsize=1)
def _changed_code(hook: object) -> Rescanned[list[str]]:
    def scan(watch: Watch) -> Iterator[str]:
        yield from _changed_globals(watch)
        methods = watch.members(vars(compiler.CUDABackend))
        methods["add_stages"] = getattr(hook, "__wrapped__", hook)
        yield from _changed_members("CUDABackend", methods, watch)
        yield from _changed_members("CUDAOptions", watch.members(vars(compiler.CUDAOptions)), watch)
        for name in _NATIVE:
            yield from replaced_in(getattr(compiler, name), f"triton._C.libtriton.{name}", watch)

    return Rescanned(lambda watch: [*scan(watch)])


@functools.cache
def variables_named_in_the_back_end() -> frozenset[str]:
    """Gives the texts in the back end's code that look like environment variables.

    A release has none. An edited back end may read them, and no worker has them.
    """
    texts = (each for code in _code_on_disk().values() for each in code.co_consts)
    return frozenset(t for t in texts if type(t) is str and re.fullmatch(r"[A-Z][A-Z0-9_]{2,}", t))


@functools.cache
def _code_on_disk() -> dict[str, CodeType]:
    """Gives the code that the back end's file holds, by qualified name."""
    found, waiting = {}, [compiler.__loader__.get_code(compiler.__name__)]
    while waiting:
        code = waiting.pop()
        found[code.co_qualname] = code
        waiting += (each for each in code.co_consts if type(each) is CodeType)
    return found


def _changed_globals(watch: Watch) -> Iterator[str]:
    on_disk = _code_on_disk()
    spelled = {name for code in on_disk.values() for name in code.co_names}
    for name, value in watch.members(vars(compiler)).items():
        if name.startswith("__") or name in _NATIVE or name not in spelled:
            continue
        if name in on_disk and not isinstance(value, type):
            is_stock = _is_as_on_disk(value, name, watch)
        elif isinstance(value, ModuleType):
            is_stock = value.__name__.rpartition(".")[2] == name and is_stock_module(value.__name__)
        else:  # a constant or a table would have to be compared with a worker's
            is_stock = _is_imported(value) and name in on_disk["<module>"].co_names
        if not is_stock:
            yield name


def _changed_members(owner: str, members: Mapping[str, Any], watch: Watch) -> Iterator[str]:
    for name, value in members.items():
        if f"{owner}.{name}" in _code_on_disk():
            if not _is_as_on_disk(value, f"{owner}.{name}", watch):
                yield f"{owner}.{name}"
        elif not name.startswith("__") and (callable(value) or hasattr(type(value), "__get__")):
            yield f"{owner}.{name}"


def _is_as_on_disk(value: Any, name: str, watch: Watch) -> bool:
    if type(value) in (staticmethod, classmethod):
        return _is_as_on_disk(value.__func__, name, watch)
    if type(value) is property:
        return _is_as_on_disk(value.fget, name, watch)
    if type(value).__module__ == "functools":  # a cache
        return _is_as_on_disk(getattr(value, "__wrapped__", None), name, watch)
    if type(value) is not FunctionType:
        return False
    watch.function(value)
    return value.__globals__ is vars(compiler) and value.__code__ == _code_on_disk()[name]


def _is_imported(value: Any) -> bool:
    """Says whether it is a class, a function or a type's name from Triton or from Python."""
    if isinstance(value, functools.partial):
        return _is_imported(value.func)
    if isinstance(value, FunctionType):
        # By its file, since functools.wraps lets it claim any module.
        module = value.__globals__.get("__name__") or ""
        is_pythons = is_stock_module(module) and not module.startswith("triton")
        return is_pythons or value.__code__.co_filename.startswith(FOLDER)
    if isinstance(value, type):
        return is_stock_module(value.__module__)
    return type(value).__module__ == "typing"


def is_stock_module(module: str) -> bool:
    return module.partition(".")[0] in _STOCK_PACKAGES
