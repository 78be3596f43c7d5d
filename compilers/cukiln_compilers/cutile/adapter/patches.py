"""Notices a program that has changed cuda-tile, whose frontend a worker's would then not match.

A function or a class is judged by where it was defined, so it does not matter when it was put in
place. Any other value is compared with what it was when its module was first seen here.
"""

import functools
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import cuda.tile as ct

from cukiln_compilers.cutile.adapter.compiler_lock import COMPILE_MODULE, compiler_lock

_PACKAGE = "cuda.tile"
_FOLDER = os.path.dirname(ct.__file__) + os.sep
# They call the compiler, and it never calls them.
_NOT_REACHED = (
    *(f"{_PACKAGE}.{name}" for name in ("jax", "tune", "compilation._export", "_execution.kernel")),
    f"{_PACKAGE}.compilation.export_kernel",
    f"{COMPILE_MODULE}.compile_tile",  # the hook's own place
    f"{COMPILE_MODULE}._cukiln",
)
# What the frontend itself takes from the public module. Capture checks what a kernel takes.
_PUBLIC_NAMES_USED = (
    *("ArrayAnnotation", "ByTarget", "DType", "MemoryOrder", "MemoryScope", "RoundingMode"),
    "ensure_constant",
)
# cuda-tile fills these as it runs.
_CHANGED_BY_CUDA_TILE = ("_tile_ty_cache", "stub_aliases", "_instance", "_unknown_loc")
_STOCK_PACKAGES = (sys.stdlib_module_names - {"unittest", "__main__"}) | {
    "cutile_cache",
    "typing_extensions",
}
# With one of these replaced, the same bytecode may give another cubin.
_AFTER_THE_FRONTEND = tuple(
    f"{COMPILE_MODULE}.{name}"
    for name in ("compile_cubin", "_CompilerBinary", "_find_compiler_bin", "_tileiras_opt_level")
)
_VERSION_PROBE = "_get_max_supported_bytecode_version"

# Most members are of these types, which hold no code. A hit has no time to look further.
_DATA_TYPES = frozenset(
    {bool, dict, float, int, list, str, tuple, ModuleType, NoneType, GetSetDescriptorType}
)

_innards = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


def find_patches() -> list[str]:
    """The dotted name of each thing that is not as NVIDIA made it."""
    return _watch.patches(())


def start_watching(*just_imported: ModuleType) -> None:
    """Takes a first look, so that a constant is seen before the program can change it."""
    _watch.patches(just_imported)


def changes_assembly(patch: str) -> bool:
    return patch.startswith(_AFTER_THE_FRONTEND)


def patched_bytecode_version(patches: list[str], temp_dir: str) -> str | None:
    """That which a replaced probe gives."""
    if f"{COMPILE_MODULE}.{_VERSION_PROBE}" not in patches:
        return None
    module = sys.modules[COMPILE_MODULE]
    probe = getattr(module, _VERSION_PROBE)
    return str(probe(temp_dir, allow_dev=module.dev_features_enabled()).as_string())


def is_foreign(value: Any, name: object = None) -> bool:
    """Whether it was made outside cuda-tile and Python, or in cuda-tile under another name."""
    kind = type(value)
    if kind is FunctionType:
        return _is_foreign_function(value, name)
    if kind in (staticmethod, classmethod):
        return is_foreign(value.__func__, name)
    if kind is property:
        return is_foreign(value.fget, name)
    if kind is MethodType:
        return is_foreign(value.__func__)
    if kind is BuiltinFunctionType:
        return not _is_stock_module(value.__module__ or "builtins")
    if kind.__module__ == "functools":  # a cache, or a partial call
        return is_foreign(getattr(value, "__wrapped__", None) or getattr(value, "func", None))
    return not _is_stock_module((value if isinstance(value, type) else kind).__module__)


def _is_foreign_function(function: FunctionType, name: object) -> bool:
    # By its globals and its file, since functools.wraps lets it claim any module and name.
    module, file = function.__globals__.get("__name__") or "", function.__code__.co_filename
    if wrapped := getattr(function, "__wrapped__", None):
        return not _is_stock_module(module) or is_foreign(wrapped, name)
    if file.startswith(_FOLDER):
        return isinstance(name, str) and function.__name__ not in (name, "<lambda>")
    if module.startswith(_PACKAGE):
        return not (file.startswith("<") and _is_special(name))  # as dataclasses make them
    return not (_is_stock_module(module) or module.startswith("namedtuple_"))


@functools.cache
def _is_stock_module(name: str) -> bool:
    return name.startswith((_PACKAGE, "cuda.lang")) or name.partition(".")[0] in _STOCK_PACKAGES


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name[:1] == name[-1:] == "_"


class _Namespace:
    """The members of a module, a class or a table, and what they were at first sight."""

    def __init__(self, label: str, members: Mapping[Any, Any], has_names: bool) -> None:
        self.members = members
        self._label = label
        self._has_names = has_names
        self._stock = dict(members)
        code = [item for item in self._stock.items() if type(item[1]) not in _DATA_TYPES]
        foreign = [key for key, value in code if self._is_foreign(key, value)]
        for key in foreign:
            del self._stock[key]
        self.was_patched = bool(foreign)
        functions = [
            each for key, each in code if type(each) is FunctionType and key not in foreign
        ]
        for function in functions:  # the list grows
            if type(wrapped := getattr(function, "__wrapped__", None)) is FunctionType:
                functions.append(wrapped)
        self.functions = dict(zip(functions, map(_innards, functions), strict=True))

    def patches(self) -> Iterator[str]:
        members = dict(self.members)
        keys = [key for key in self._stock if members.get(key, self) is not self._stock[key]]
        keys += [
            key for key in members if key not in self._stock and self._is_added(key, members[key])
        ]
        keys += [each.__name__ for each, was in self.functions.items() if _innards(each) != was]
        for key in keys:
            label = f"{self._label}.{getattr(key, '__name__', key)}"
            is_unused = self._label == _PACKAGE and key not in _PUBLIC_NAMES_USED
            if not (is_unused or key in _CHANGED_BY_CUDA_TILE or label.startswith(_NOT_REACHED)):
                yield label

    def _is_added(self, key: Any, value: Any) -> bool:
        """Python adds submodules and notes of its own, and a test may have undone its patch."""
        if callable(value) or hasattr(type(value), "__get__"):
            return self._is_foreign(key, value)
        return not (_is_special(key) or isinstance(value, ModuleType))

    def _is_foreign(self, key: Any, value: Any) -> bool:
        if key in ("__loader__", "__spec__"):  # whatever imported it
            return False
        return is_foreign(value, key if self._has_names else None)


def _namespaces_of(module: ModuleType) -> Iterator[_Namespace]:
    yield _Namespace(module.__name__, vars(module), has_names=True)
    for name, value in list(vars(module).items()):
        tables: list[Mapping[Any, Any]] = []
        if is_class := isinstance(value, type):
            if value.__module__ == module.__name__ and value.__name__ == name:
                tables = [vars(value)]
        elif type(value) is dict and not _is_special(name) and name not in _CHANGED_BY_CUDA_TILE:
            tables = [value]
        elif type(value).__name__ == "ImplRegistry":
            tables = [value.op_implementations, *value._overloaded_implementations.values()]
        for table in tables:
            if not (label := f"{module.__name__}.{name}").startswith(_NOT_REACHED):
                yield _Namespace(label, table, has_names=is_class)


class _Watch:
    def __init__(self) -> None:
        self._modules: dict[str, list[_Namespace]] = {}
        self._module_count = 0
        self._views: list[Any] = []
        self._functions: list[FunctionType] = []
        # All that was watched at the latest full look, and what that found.
        self._latest: tuple[list[Any], list[Any], list[str]] = [], [], []

    def patches(self, just_imported: tuple[ModuleType, ...]) -> list[str]:
        values, innards, patches = self._latest
        now = self._state()
        is_same = len(now[0]) == len(values) and all(map(operator.is_, now[0], values))
        if is_same and now[1] == innards and not self._new_modules(just_imported):
            return patches
        # `frontend` swaps some functions while it runs, perhaps in another thread.
        with compiler_lock():
            modules = self._new_modules(just_imported)
            new = {module.__name__: [*_namespaces_of(module)] for module in modules}
            self._modules = self._modules | new
            every = [*chain.from_iterable(self._modules.values())]
            self._views = [namespace.members.values() for namespace in every]
            self._functions = [*{function for each in every for function in each.functions}]
            state = self._state()
            just_seen = {*chain.from_iterable(new.values())}
            suspects = (each for each in every if each.was_patched or each not in just_seen)
            patches = sorted({patch for each in suspects for patch in each.patches()})
            self._latest = *state, patches
        return patches

    def _state(self) -> tuple[list[Any], list[Any]]:
        return [*chain.from_iterable(self._views)], [*map(_innards, self._functions)]

    def _new_modules(self, just_imported: tuple[ModuleType, ...]) -> list[ModuleType]:
        if (count := len(sys.modules)) == self._module_count:
            return []
        new = [
            module
            for name, module in sys.modules.copy().items()
            if name.startswith(_PACKAGE) and name not in self._modules
            if f"{name}.".startswith(f"{_PACKAGE}.") and not name.startswith(_NOT_REACHED)
        ]
        if not new:
            self._module_count = count
        # Another thread may be in the middle of importing one.
        return [
            module
            for module in new
            if module in just_imported or not getattr(module.__spec__, "_initializing", False)
        ]


_watch = _Watch()
