"""Notices a changed function, class or constant of libtriton.

Each of its members says what it is called and where it belongs, so no earlier look is needed.
"""

import enum
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from cukiln_compilers.watch import Watch

# Only the frontend uses these, and frontend.py looks at them.
_FOR_THE_FRONTEND = ("builder", "op_builder")
_FUNCTIONS = frozenset(
    {"builtin_function_or_method", "instancemethod", "nb_func", "nb_method", "wrapper_descriptor"}
)
_BINDERS = ("builtins", "nanobind", "pybind11_builtins")
_CONSTANT_PREFIX = "OPTIMIZE_"


def replaced_in(module: Any, path: str, watch: Watch) -> Iterator[str]:
    """Yields each member of a native module that is not libtriton's own.

    `path` is the dotted name that the module should have.
    """
    if type(module) is not ModuleType or module.__name__ != path:
        yield path
        return
    constants: set[int] = set()
    for name, value in watch.members(vars(module)).items():
        place, kind = f"{path}.{name}", type(value)
        if kind.__name__ in _FUNCTIONS:
            if (value.__name__, getattr(value, "__module__", None)) != (name, path):
                yield place
        elif isinstance(value, ModuleType):
            yield from replaced_in(value, place, watch)
        elif name.startswith("__") or name in _FOR_THE_FRONTEND:
            continue
        elif isinstance(value, type):
            is_stock = (value.__name__, value.__module__) == (name, path)
            yield from replaced_in_class(value, place, watch) if is_stock else [place]
        elif not _is_the_constant(name, value, path) or id(value) in constants:
            yield place
        else:
            constants.add(id(value))  # some have no name, but no two are one object


def _is_the_constant(name: str, value: object, path: str) -> bool:
    if type(value) is int:
        return not name.startswith(_CONSTANT_PREFIX)
    return type(value).__module__ == path and getattr(value, "name", name) == name


def replaced_in_class(kind: type, path: str, watch: Watch) -> Iterator[str]:
    for name, value in watch.members(vars(kind)).items():
        if type(value).__name__ in _FUNCTIONS:
            is_stock = value.__name__ == name or name.startswith("_")
        elif type(value) is kind:
            is_stock = getattr(value, "name", name) == name
        elif type(value) is FunctionType:
            is_stock = value.__globals__ is vars(enum)
        elif type(value) in (staticmethod, classmethod, property):
            inner = value.fget if type(value) is property else value.__func__
            is_stock = type(inner).__name__ in _FUNCTIONS or name == "_generate_next_value_"
        else:
            is_stock = type(value).__module__ in (*_BINDERS, "enum") and not callable(value)
            is_stock |= issubclass(kind, enum.Enum) and name.startswith("_")
        if not is_stock:
            yield f"{path}.{name}"
