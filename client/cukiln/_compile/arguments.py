"""Describes a launch's arguments for a tuning key: all that decides its speed but their data."""

import dataclasses
import enum
import numbers
from typing import Any

from cukiln_core.tuning import NotShared, SweepReason
from cukiln_core.values import Json, float_to_bits

_ALIGNMENT = 16  # compilers specialize on it
_DTYPE_CLASSES = ("DType", "dtype")


def describe_argument(value: Any) -> Json:
    """Raises NotShared for a value of a type that it does not know."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if isinstance(value, tuple | list):
        return [describe_argument(item) for item in value]
    if isinstance(value, enum.Enum):
        return {"member": [kind.__qualname__, value.name]}
    if isinstance(value, numbers.Integral):
        return {kind.__name__: int(value)}
    if isinstance(value, numbers.Real):
        return {kind.__name__: float_to_bits(float(value))}
    if array := _describe_array(value):
        return {"array": array}
    if any(base.__name__ in _DTYPE_CLASSES for base in kind.__mro__):
        return {"dtype": str(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return {kind.__qualname__: [describe_argument(each) for each in fields]}
    raise NotShared(SweepReason.UNKNOWN_ARGUMENT, kind.__qualname__)


def _describe_array(value: Any) -> Json:
    if hasattr(value, "data_ptr") and hasattr(value, "stride"):  # torch's is far quicker this way
        shape, strides, dtype, address = value.shape, value.stride(), value.dtype, value.data_ptr()
    elif said := getattr(value, "__cuda_array_interface__", None):
        shape, strides, address = said["shape"], said.get("strides"), said["data"][0]
        dtype = getattr(value, "dtype", said["typestr"])
    else:
        return None
    layout = [[*map(int, shape)], strides and [*map(int, strides)]]
    return [*layout, str(dtype), address % _ALIGNMENT == 0]
