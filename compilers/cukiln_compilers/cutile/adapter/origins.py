"""Tells by where a function or a class was defined whether a program has put it in cuda-tile."""

import functools
import sys
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from cukiln_compilers.cutile.adapter.wheel import FOLDER

PACKAGE = "cuda.tile"
_STOCK_PACKAGES = (sys.stdlib_module_names - {"unittest", "__main__"}) | {
    "cutile_cache",
    "typing_extensions",
}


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
    if file.startswith(FOLDER):
        return isinstance(name, str) and function.__name__ not in (name, "<lambda>")
    if module.startswith(PACKAGE):
        return not (file.startswith("<") and is_special(name))  # as dataclasses make them
    return not (_is_stock_module(module) or module.startswith("namedtuple_"))


@functools.cache
def _is_stock_module(name: str) -> bool:
    return name.startswith((PACKAGE, "cuda.lang")) or name.partition(".")[0] in _STOCK_PACKAGES


def is_special(name: object) -> bool:
    return isinstance(name, str) and name[:1] == name[-1:] == "_"
