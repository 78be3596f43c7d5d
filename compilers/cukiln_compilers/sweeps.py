"""What a framework and the cache exchange about an autotuning sweep."""

import dataclasses
import enum
import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from cukiln_core.errors import CannotCache
from cukiln_core.requests import Label
from cukiln_core.tuning import SweepReason, TuningRecord
from cukiln_core.values import Json, float_to_bits

_ALIGNMENT = 16  # compilers specialize on it
_DTYPE_CLASSES = ("DType", "dtype")


class SweepDescription(NamedTuple):
    """All that decides a sweep's timings. The cache adds the GPU's model and the compiler."""

    parts: list[Json]
    label: Label | None = None  # if no compile of the sweep has begun yet
    stream: int = 0  # the CUstream on which it is timed


class Sweep(Protocol):
    """Takes one sweep's result from a record or makes a record of it, and counts what happened."""

    seconds: float  # that it has spent on timing; the framework keeps this up to date

    @property
    def is_shared(self) -> bool:
        """Whether the user has asked for shared tuning. If not, only `report` has a use."""

    @property
    def is_recording(self) -> bool:
        """Whether `find` found no record, and one can still be made."""

    @property
    def reason(self) -> enum.StrEnum | None:
        """Why it has neither taken a record nor made one."""

    def find(
        self,
        configs: int,
        describe: Callable[[], SweepDescription],
        can_take: Callable[[TuningRecord], bool],
    ) -> TuningRecord | None:
        """Gives the record that answers it. If `describe` raises, the sweep is not shared."""

    def timing(self) -> AbstractContextManager[None]:
        """Goes around the compiles of configs, which a run that has the record will not need."""

    def record(self, make: Callable[[str], TuningRecord]) -> TuningRecord | None:
        """Stores what `make` gives for the compiler's identity. `make` may raise CannotCache.

        Gives another rank's record if that came first, and the program must then use it.
        """

    def give_up(self, why: enum.StrEnum | Exception) -> None:
        """The sweep will not be recorded. The first reason stands."""

    def report(self) -> None:
        """Counts the sweep as it stands. The latest report is the one that counts."""


def describe_argument(value: Any) -> Json:
    """Gives all that decides a launch's speed but the data. Raises CannotCache."""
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
    raise CannotCache(SweepReason.UNKNOWN_ARGUMENT, kind.__qualname__)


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
