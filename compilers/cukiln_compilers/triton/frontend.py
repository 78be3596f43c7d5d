"""Hashes Triton's frontend and language as this process has them.

A program may replace any part of them. If it puts another of Triton's own there, or a plain value,
the hash changes. With code of its own there is no hash, and its kernels go by their IR.
"""

import functools
import hashlib
import importlib
import inspect
import marshal
import sys
import types
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir
from triton.runtime import jit

from cukiln_compilers.triton import preview
from cukiln_compilers.triton.native_patches import replaced_in_class
from cukiln_compilers.triton.patches import FOLDER, is_stock_module
from cukiln_compilers.watch import Rescanned, Watch

# Triton imports these only when it first compiles.
_IMPORTED_LATE = ("compiler.code_generator", "language.semantic", "language.extra.cuda.libdevice")
_LANGUAGE = "triton.language"
# `target_info` asks the driver, so a kernel that calls it goes by its IR. `hip` is for AMD's GPUs.
_LEFT_OUT = (f"{_LANGUAGE}.target_info", f"{_LANGUAGE}.extra.hip")
# The import of a package leaves these behind. They hold its paths, and nothing reads them.
_LEFT_OVER = frozenset(
    f"{_LANGUAGE}.extra.{name}" for name in ("module", "module_finder", "modules", "spec")
)
# Programs wrap the rest of these classes to watch or tune launches, which changes no IR.
_USED_MEMBERS = {
    triton.compiler.ASTSource: ("make_ir",),
    jit.JITFunction: ("get_capture_scope", "is_gluon", "parse", "repr", "src", "type"),
    jit.ConstexprFunction: ("__call__", "__get__", "type"),
    jit.BoundConstexprFunction: ("__call__",),
}
_PARTS = {
    jit.JITFunction: attrgetter("fn", "src", "noinline", "starting_line_number"),
    jit.ConstexprFunction: attrgetter("fn", "src"),
}
_PLAIN = (type(None), bool, int, float, str, bytes)
# These hold nothing that could change a kernel. Triton asks its driver only to check for errors.
_INERT = (
    *(object, inspect.Signature, type(triton.runtime.driver)),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
)
_MODULES_OF_ANNOTATIONS = ("__future__", "typing")
# Each of these calls what it holds under one of the names below.
_WRAPPERS = (
    *(types.BuiltinFunctionType, types.MethodType, types.WrapperDescriptorType),
    *(functools.partial, functools.cached_property, type(functools.cache(len))),
)
_WRAPPED = ("func", "args", "keywords", "__wrapped__", "__func__", "__self__", "__name__")
# The version of marshal whose bytes do not depend on which objects are shared or interned.
_BY_VALUE = 2


class Frontend(NamedTuple):
    digest: str
    names: dict[int, str]  # by `id`, of each of its members that is in the digest whole
    files: list[str]  # of its own `@jit` functions, which debug info names
    patch: str = ""  # what the program has put its own code into, if there is no digest


class _Foreign(Exception):
    """The scan has met something that is not Triton's, or that it cannot describe whole."""


def code_parts(code: CodeType) -> tuple[Any, ...]:
    """Gives all that decides what the code does, without its file and its lines."""
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    names = code.co_names, code.co_freevars
    return code.co_code, code.co_exceptiontable, arguments, names, _constant(code.co_consts)


def _constant(value: Any) -> Any:
    """Gives what marshal can write. No constant is a list, so a list can stand for another kind."""
    if (kind := type(value)) is tuple:
        return tuple(map(_constant, value))
    if kind is slice:  # a constant from Python 3.14 on
        return ["slice", value.start, value.stop, value.step]
    return ["code", code_parts(value)] if kind is CodeType else value


def digest_of(parts: Any) -> str:
    return hashlib.sha256(marshal.dumps(parts, _BY_VALUE)).hexdigest()


class _Scan:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        for name in _IMPORTED_LATE:
            importlib.import_module(f"triton.{name}")
        language = (name for name in [*sys.modules] if name.startswith(_LANGUAGE))
        self._modules = {name for name in language if not name.startswith(_LEFT_OUT)}
        self._modules |= {"triton._utils", "triton.compiler.code_generator"}
        self._numbers: dict[int, int] = {}
        self._seen: list[Any] = []  # so that no `id` is used again
        self._names: dict[int, str] = {}
        self._files: set[str] = set()

    def result(self) -> Frontend:
        parts, place = [], ""
        try:
            for module in sorted(self._modules):
                for name, value in self._members(vars(sys.modules[module])):
                    place = f"{module}.{name}"
                    is_submodule = type(value) is ModuleType and value is sys.modules.get(place)
                    if not (is_submodule or place in _LEFT_OVER):
                        parts.append((place, self._describe(value)))
                    if self._is_described_whole(value):
                        self._names.setdefault(id(value), place)
            for kind, names in _USED_MEMBERS.items():
                place = kind.__name__
                spaces = [self._watch.members(vars(base)) for base in kind.__mro__]
                parts += ((name, [self._describe(s.get(name)) for s in spaces]) for name in names)
            if place := next(replaced_in_class(ir.builder, "ir.builder", self._watch), ""):
                raise _Foreign
        except _Foreign:
            return Frontend("", {}, [], place)
        return Frontend(digest_of(parts), self._names, sorted(self._files))

    def _is_described_whole(self, value: Any) -> bool:
        if isinstance(value, jit.JITCallable):
            value = value.fn
        if type(value) is FunctionType:
            return value.__globals__.get("__name__") in self._modules
        module = (value if isinstance(value, type) else type(value)).__module__
        return module in self._modules or module.startswith("triton._C.")

    def _members(self, namespace: Any) -> list[tuple[str, Any]]:
        """Gives a namespace's members, less data that Python adds, such as `__slotnames__`."""
        return [
            (name, value)
            for name, value in self._watch.members(namespace).items()
            if not name.startswith("__") or callable(value) or hasattr(type(value), "__get__")
            if not name.startswith("__annotate")  # its closure holds all of its class's data
        ]

    def _describe(self, value: Any) -> Any:
        if (kind := type(value)) in _PLAIN:
            return value
        if kind is tuple:
            return tuple(map(self._describe, value))
        if id(value) in self._numbers:
            return [self._numbers[id(value)]]
        self._numbers[id(value)] = len(self._seen)
        self._seen.append(value)
        return kind.__name__, self._contents(value)

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is ModuleType:
            _require(is_stock_module(value.__name__))
            # Triton runs each package in `extra` a second time, as a module that is not listed.
            is_a_copy = value is not sys.modules.get(value.__name__)
            return value.__name__, is_a_copy and self._describe(tuple(self._members(vars(value))))
        if isinstance(value, type):
            _require(is_stock_module(value.__module__))
            is_scanned = value.__module__ in self._modules
            members = self._members(vars(value)) if is_scanned else ()
            bases = value.__bases__ if is_scanned else ()
            return value.__module__, value.__qualname__, self._describe((bases, *members))
        if kind in _PARTS:
            self._files.add(value.fn.__code__.co_filename)
            return self._describe(self._watch.attributes(value, _PARTS[kind]))
        if kind in (staticmethod, classmethod):
            return self._describe(value.__func__)
        if isinstance(value, property):
            return self._describe((value.fget, value.fset))
        if kind is dict:
            return self._describe(tuple(self._watch.members(value).items()))
        if kind is list:
            return self._describe(tuple(self._watch.items(value)))
        if kind in (set, frozenset):
            return sorted(map(repr, self._watch.items(value)))
        return self._instance(value)

    def _function(self, function: FunctionType) -> Any:
        code, home = function.__code__, function.__globals__.get("__name__") or ""
        if not home.startswith("triton") and function.__globals__ is not vars(preview):
            _require(is_stock_module(home) or home.startswith("namedtuple_"))
            # A decorator such as `contextmanager` holds the function that does the work.
            return home, code.co_qualname, self._describe(_cell_values(function))
        is_generated = code.co_filename.startswith("<") and code.co_name.startswith("__")
        _require(code.co_filename.startswith((FOLDER, preview.__file__)) or is_generated)
        self._watch.function(function)
        named = (function.__kwdefaults__ or {}).items(), vars(function).items()
        values = function.__defaults__, _cell_values(function), *map(tuple, named)
        return code_parts(code), self._describe(values)

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        _require(is_stock_module(kind.__module__))
        if kind.__module__ in self._modules:
            return self._describe((kind, *self._watch.members(vars(value)).items()))
        if kind.__module__.startswith("triton._C."):
            return getattr(value, "name", None)
        if kind in _WRAPPERS:
            return self._describe(tuple(getattr(value, name, None) for name in _WRAPPED))
        _require(kind in _INERT or kind.__module__ in _MODULES_OF_ANNOTATIONS)
        return None


def _cell_values(function: FunctionType) -> tuple[Any, ...]:
    try:
        return tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:  # a variable has no value yet
        raise _Foreign from None


def _require(is_tritons: bool) -> None:
    if not is_tritons:
        raise _Foreign


current_frontend = Rescanned(lambda watch: _Scan(watch).result())
