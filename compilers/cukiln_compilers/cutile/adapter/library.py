"""The objects that a worker has as well as the client, and so can be sent by name."""

import builtins
import dataclasses
import functools
import importlib
import sys
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cuda.tile as ct
from cuda.tile import _annotated_function, _cext, _execution, _stub
from cuda.tile._by_target import UNSPECIFIED
from cuda.tile._compiler_options import CompilerOptions
from cuda.tile.compilation import _signature

from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.snapshot import unwrap

_PYTHON_MODULES = ("builtins", "math", "_operator")
_BOUNDED_NAME, _BOUNDED_MODULE = "cukiln:bounded", "cukiln_compilers.checks.ir.bounded"
_PLAIN_MARKS = {
    "_cutile_compiled_host_function",
    "_cutile_function_wrapper",
    "_cutile_simt_function",
    "_cutile_tile_function",
}
_RECORDS = {
    record.__name__: record
    for record in (
        CompilerOptions,
        _annotated_function.HeterogeneousTupleNode,
        _annotated_function.HomogeneousTupleNode,
        _annotated_function.LeafAnnotationNode,
        _signature.ArrayConstraint,
        _signature.ConstantConstraint,
        _signature.ListConstraint,
        _signature.ScalarConstraint,
        _signature.TupleConstraint,
        _stub.ArrayAnnotation,
        _stub.ListAnnotation,
        _stub.ScalarAnnotation,
        *versions.newer_constraints(),
    )
}
_STATIC_FORMS = ("static_eval", "static_assert", "static_iter", "static_exception")
_FORMATTERS = {id(each): each for each in (print, str, repr, _stub.print, _stub.printf)}


def name_of(value: object) -> str | None:
    """Gives "module:name" if `object_named` gives this very object for it on any machine."""
    if value is getattr(sys.modules.get(_BOUNDED_MODULE), "bounded", _BOUNDED_NAME):
        return _BOUNDED_NAME
    if isinstance(value, ModuleType):
        name = f"{value.__name__}:"
    elif isinstance(value, ct.DType):
        name = f"cuda.tile._cext:{value.name}"
    elif isinstance(value, Enum):
        name = f"{type(value).__module__}:{type(value).__qualname__}.{value._name_}"
    elif isinstance(value, BuiltinFunctionType | type) or _is_stock_stub(value):
        name = f"{value.__module__}:{value.__qualname__}"  # type: ignore[attr-defined]
    else:
        return None
    try:
        return name if object_named(name) is value else None
    except (AttributeError, LookupError):
        return None


def object_named(name: str) -> Any:
    if name == _BOUNDED_NAME:
        return importlib.import_module(_BOUNDED_MODULE).bounded
    module, _, path = name.partition(":")
    is_cutile = module in ("cuda", "cuda.tile") or (module.startswith("cuda.tile._") and path)
    if not (is_cutile or (module in _PYTHON_MODULES and path)):
        raise LookupError(f"{name} is not in cuda-tile or in Python's built-in modules")
    found = sys.modules.get(module) or importlib.import_module(module)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    return found


def is_stock_attribute(name: str, value: object) -> bool:
    """Says whether `value` is what cuda-tile itself has under this name."""
    own_name = name_of(value) or ""
    return own_name.startswith("cuda.tile") and own_name.replace(":", ".").strip(".").endswith(
        f".{name}"
    )


def _is_stock_stub(value: object) -> bool:
    # The file, since functools.wraps lets any function claim cuda-tile's module and name.
    return (
        isinstance(value, FunctionType)
        and _execution.is_stub(value)
        and value.__code__.co_filename.startswith(versions.FOLDER)
        and unwrap(value).__code__.co_filename.startswith(versions.FOLDER)
    )


def is_plain_function(function: FunctionType) -> bool:
    """Says whether the frontend does nothing with `function` but inline its text."""
    inner = unwrap(function)
    marks = {name for name in vars(function) if name.startswith("_cutile_")}
    registry = getattr(sys.modules.get("cuda.tile._ir.ops"), "tile_impl_registry", None)
    return (
        isinstance(inner, FunctionType)
        and not vars(inner).keys() & {"__wrapped__", "__signature__", "_cutile_python_stub"}
        and marks <= _PLAIN_MARKS
        and _execution.is_function_allowed_in(function, "device")
        and function not in _execution.stub_aliases
        # The frontend takes whatever stands in for `print` at its import for the real one.
        and id(function) not in map(id, vars(builtins).copy().values())
        and not (registry and function in registry.op_implementations)
    )


def static_form(value: object) -> str | None:
    """Names the keyword-like function that `value` is, whose arguments Python evaluates."""
    for name in _STATIC_FORMS:
        if value is getattr(_stub, name):
            return name
    return None


def is_formatter(value: object) -> bool:
    return id(value) in _FORMATTERS


def native_dtype(value: object) -> object | None:
    """Gives cuda-tile's own dtype for one of torch's or numpy's."""
    native: object | None = _cext.foreign_dtype_object_to_native(value)
    return native


def record_of(value: Any) -> tuple[str, dict[str, Any]] | None:
    """Gives the class name and fields of one of cuda-tile's descriptions of a call."""
    name = type(value).__name__
    if type(value) is ct.ByTarget:
        default = [] if value._default is UNSPECIFIED else [("default", value._default)]
        return name, {"items": [*value._by_target.items(), *default]}
    if _RECORDS.get(name) is type(value):
        return name, {field: getattr(value, field) for field in _fields_of(name)}
    return None


@functools.cache
def _fields_of(record: str) -> list[str]:
    return [field.name for field in dataclasses.fields(_RECORDS[record])]


def make_record(name: str, fields: dict[str, Any]) -> Any:
    return ct.ByTarget(**dict(fields["items"])) if name == "ByTarget" else _RECORDS[name](**fields)


def is_data(value: Any) -> bool:
    """Says whether Python itself cannot tell the value from a worker's copy of it."""
    if type(value) in (tuple, list):
        return all(map(is_data, value))
    if type(value) is float:
        return bool(value == value)  # containers compare NaN by identity
    is_scalar = value is None or type(value) in (bool, int, str) or isinstance(value, Enum)
    return is_scalar or isinstance(value, ct.DType)
