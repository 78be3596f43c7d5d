"""Spells out all that a module of cuda-tile holds, in words that are the same in any Python.

The digest of those words is compared with the wheel's, so it does not matter when a program has
changed a constant, a default, a table or an attribute of an object. A function or a class that a
program has put there is told by where it was defined.
"""

import functools
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum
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

from cuda.tile import _cext, _debug

from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE, FOLDER, PACKAGE

# They call the compiler or the driver, and the compiler never calls them.
NOT_REACHED = (
    *(f"{PACKAGE}.{name}" for name in ("_library_lifecycle", "_load_libcuda")),
    *(f"{PACKAGE}.{name}" for name in ("jax", "tune", "compilation._export", "_execution.kernel")),
    f"{PACKAGE}.compilation.export_kernel",
    f"{COMPILE_MODULE}.compile_tile",  # the hook's own place
    f"{COMPILE_MODULE}._cukiln",
)
_HOLDERS_OF_UNREACHED = frozenset(name.rpartition(".")[0] for name in NOT_REACHED)
# What the frontend itself takes from the public module. Capture checks what a kernel takes.
_PUBLIC_NAMES_USED = (
    *("ArrayAnnotation", "ByTarget", "DType", "MemoryOrder", "MemoryScope", "RoundingMode"),
    "ensure_constant",
)
_LEFT_OUT = frozenset(
    {
        # cuda-tile fills these as it runs.
        *("_tile_ty_cache", "_value_cache", "stub_aliases", "_instance", "_unknown_loc"),
        # Python's own notes, and whatever imported the module.
        *("_abc_impl", "_is_protocol", "_is_runtime_protocol", "__loader__", "__spec__"),
        *("__annotate__", "__annotate_func__"),
    }
)
# The environment sets these. A call reads them where cuda-tile does, so only copies must agree.
_SETTINGS = frozenset(name for name in vars(_debug) if name.isupper())
_DEFAULT_IS_A_SETTING = f"{COMPILE_MODULE}.compile_cubin"
_SCALARS = frozenset({bool, bytes, float, int, str, NoneType})
_CONTAINERS = (dict, list, set, frozenset)
# Most members are of these types, which hold no code. A hit has no time to look further.
_DATA_TYPES = _SCALARS | {dict, list, tuple, ModuleType, GetSetDescriptorType}
_STOCK_PACKAGES = (sys.stdlib_module_names - {"unittest", "__main__"}) | {
    "cutile_cache",
    "typing_extensions",
}


class Contents:
    """One look at a module."""

    def __init__(self, module: ModuleType) -> None:
        self.foreign: list[str] = []  # the dotted names of what was defined elsewhere
        self.words: list[object] = []
        self._name = module.__name__
        self._seen: dict[int, int] = {}
        self._containers: list[Collection[Any]] = []
        self._functions: list[tuple[FunctionType, object, object, object]] = []
        self._members(self._name, vars(module))
        self._held = [*chain.from_iterable(self._containers)]

    def is_current(self) -> bool:
        """Says whether another look would find the same. This takes far less time than one."""
        for function, code, defaults, keyword_defaults in self._functions:
            if (
                function.__code__ is not code
                or function.__defaults__ is not defaults
                or function.__kwdefaults__ is not keyword_defaults
            ):
                return False
        return sum(map(len, self._containers)) == len(self._held) and all(
            map(operator.is_, chain.from_iterable(self._containers), self._held)
        )

    def _members(self, label: str, members: Mapping[str, Any], defines: bool = True) -> None:
        """Spells out a namespace.

        A function in a module or a class has the name that it was defined with.
        """
        self._containers.append(members.values())
        members = dict(members)
        names = sorted(members.keys() - _LEFT_OUT)
        if label == PACKAGE:
            classes = (name for name in names if _is_native_class(members[name]))
            names = [*_PUBLIC_NAMES_USED, *classes]
        if label in _HOLDERS_OF_UNREACHED:
            names = [name for name in names if not f"{label}.{name}".startswith(NOT_REACHED)]
        words = self.words
        for name in names:
            value: Any = members.get(name)
            kind = type(value)
            if kind is FunctionType and name not in _SETTINGS:  # a short cut for the commonest
                if _is_foreign_function(value, name if defines else None):
                    self.foreign.append(f"{label}.{name}")
                elif not _is_special(name) or _is_own_method(value, name):
                    words.append(name)
                    self._function(f"{label}.{name}", value)
            elif kind is ModuleType:
                continue
            elif kind not in _DATA_TYPES and is_foreign(value, name if defines else None):
                self.foreign.append(f"{label}.{name}")
            elif name in _SETTINGS:
                self.foreign += [f"{label}.{name}"] if value != getattr(_debug, name) else []
            elif not _is_special(name):
                words.append(name)
                self._value(f"{label}.{name}", value)

    def _value(self, label: str, value: Any) -> None:
        if (kind := type(value)) in _SCALARS:
            self.words.append(value)
        elif kind is FunctionType:
            self._function(label, value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, Enum):
            self.words += kind.__name__, value._name_
        elif kind is _cext.DType:
            self.words.append(value.name)
        elif kind is staticmethod or kind is classmethod:
            self._value(label, value.__func__)
        elif kind is property:
            self._value(label, value.fget)
        elif kind is BuiltinFunctionType:
            self.words.append(value.__name__)
        elif kind is re.Pattern:
            self.words.append(value.pattern)
        elif isinstance(value, tuple):
            self._items(label, value)
        elif kind is functools.partial:
            self._items(label, (value.func, value.args))
        elif hasattr(kind, "cache_clear"):
            self._value(label, value.__wrapped__)
        elif isinstance(value, _CONTAINERS) or _is_object_of_cuda_tile(value):
            self._container(label, value)
        elif is_foreign(value):
            self.foreign.append(label)

    def _container(self, label: str, value: Any) -> None:
        if not self._is_new(value):
            return
        if isinstance(value, dict):
            self._containers += value, value.values()
            if isinstance(value, defaultdict):  # reading one adds an empty item
                self._containers += (each for each in [*value.values()] if each in ({}, []))
                value = {key: each for key, each in dict(value).items() if each not in ({}, [])}
            self._items(label, [*value, *value.values()])
        elif isinstance(value, list):
            self._containers.append(value)
            self._items(label, [*value])
        elif isinstance(value, set | frozenset):
            self._containers.append(value)
            self._items(label, sorted(value, key=repr))
        else:
            self.words.append(type(value).__name__)
            self._members(label, getattr(value, "__dict__", {}), defines=False)

    def _items(self, label: str, items: list[Any] | tuple[Any, ...]) -> None:
        self.words.append(len(items))
        for item in items:
            if (kind := type(item)) in _SCALARS:
                self.words.append(item)
                continue
            if kind is FunctionType and is_foreign(item):
                self.foreign.append(label)
            self._value(label, item)

    def _function(self, label: str, function: FunctionType) -> None:
        self.words.append(function.__name__)
        # One that wraps a partial call has no module of its own.
        if function.__module__ not in (self._name, "functools") or not self._is_new(function):
            return  # the look at its own module goes on from here
        code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
        self._functions.append((function, code, *defaults))
        # Tables hold lambdas, which have one name.
        self.words.append(function.__name__ == "<lambda>" and code.co_firstlineno)
        if any(defaults) and label != _DEFAULT_IS_A_SETTING:
            self._items(label, defaults)
        if wrapped := getattr(function, "__wrapped__", None):
            self._value(label, wrapped)

    def _class(self, kind: type) -> None:
        if not kind.__module__.startswith(PACKAGE):
            return  # Python's own classes have other names in other releases
        self.words.append(kind.__name__)
        label = f"{self._name}.{kind.__qualname__}"
        if kind.__module__ != self._name or label.startswith(NOT_REACHED) or not self._is_new(kind):
            return
        if issubclass(kind, Enum):  # each Python keeps the members in its own way
            self._containers.append(vars(kind).values())
            members = vars(kind).items()
            self.foreign += (f"{label}.{k}" for k, v in members if _is_foreign_method(v, k))
            for name, member in kind.__members__.items():
                self._containers.append(vars(member).values())
                self._items(label, (name, member._value_))
        else:
            self._members(label, vars(kind))

    def _is_new(self, value: object) -> bool:
        """Says whether the value is met for the first time. If not, the words refer back to it."""
        count = len(self._seen)
        self.words.append(number := self._seen.setdefault(id(value), count))
        return number == count


def is_foreign(value: Any, name: object = None) -> bool:
    """Says whether it was made outside cuda-tile and Python, or in cuda-tile under another name."""
    kind = type(value)
    if kind is FunctionType:
        return _is_foreign_function(value, name)
    if kind is staticmethod or kind is classmethod:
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
    if file.startswith(FOLDER):
        return isinstance(name, str) and function.__name__ not in (name, "<lambda>")
    if module.startswith(PACKAGE):
        return not (file.startswith("<") and _is_special(name))  # as dataclasses make them
    return not (_is_stock_module(module) or module.startswith("namedtuple_"))


@functools.cache
def _is_stock_module(name: str) -> bool:
    return name.startswith((PACKAGE, "cuda.lang")) or name.partition(".")[0] in _STOCK_PACKAGES


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name[:1] == name[-1:] == "_"


def _is_native_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == PACKAGE


def _is_foreign_method(value: object, name: str) -> bool:
    return name not in _LEFT_OUT and type(value) not in _DATA_TYPES and is_foreign(value, name)


def _is_own_method(function: Any, name: str) -> bool:
    """Says whether cuda-tile has written this special method.

    Which special members Python adds depends on its release. `__init__` holds the defaults.
    """
    return function.__code__.co_filename.startswith(FOLDER) or (
        name == "__init__" and function.__module__.startswith(PACKAGE)
    )


def _is_object_of_cuda_tile(value: object) -> bool:
    """Says whether it is an instance of one of cuda-tile's classes, and not a thread's own state.

    That is told by name, since gevent replaces `threading.local`.
    """
    kind = type(value)
    return kind.__module__.startswith(PACKAGE) and not any(
        base.__name__ in ("_local", "local") for base in kind.__bases__
    )
