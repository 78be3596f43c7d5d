"""What an autotuning sweep found. Clients write these, so a reader trusts none of it.

A record names configs by their position in the sweep. In a local cache it is a file:

    cukiln tuning 1\\n
    the SHA-256 of the next line, in hex\\n
    {"key": ..., "record": {...}, "written_at": ..., "is_shared": ...}
"""

import contextlib
import hashlib
import json
import math
from enum import StrEnum
from typing import Any, NamedTuple, Self

from cukiln_core.entries import TUNING_MAGIC
from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import Key
from cukiln_core.values import Json, canonical_json, from_members

MAX_MESSAGE = 1000
_FIRST_LINE = TUNING_MAGIC + b"1"


class SweepReason(StrEnum):
    """Says why a sweep neither took a record nor made one."""

    UNKNOWN_TUNER = "the tuner is not the stock one"
    OWN_TIMER = "the program has its own timer"
    HOOK = "a hook runs around each launch"
    NOT_LAUNCHED = "it launches nothing"
    PROFILED = "a debugger or a profiler changes the timings"
    UNKNOWN_CODE = "the code cannot be identified"
    OTHER_CODE_TIMED = "other code was timed"
    UNKNOWN_ARGUMENT = "an argument cannot be described"
    UNKNOWN_GPU = "the GPU cannot be identified"
    TOO_MANY_CONFIGS = "it has too many configs"
    TRANSIENT_FAILURE = "a config failed in a way that may not recur"
    NO_TIMINGS = "no config gave a usable timing"
    UNFINISHED = "an error ended it"
    CACHE_FAULT = "a fault of the cache"


class Timing(NamedTuple):
    config: int
    mean_us: float
    samples: int
    error_margin_us: float


class FailedConfig(NamedTuple):
    config: int
    error: str  # the name of the exception's class
    message: str


class TuningRecord(NamedTuple):
    kernel: str
    compiler: str  # the identity of the one that made the machine code
    configs: int
    best: int
    timings: list[Timing]
    failures: list[FailedConfig]
    seconds: float  # that the sweep spent timing
    compile_seconds: float = 0  # of the configs that lost, which a run with this record skips

    def can_adopt(self, other: "TuningRecord") -> bool:
        """Says whether the other's winner has run in this sweep too."""
        has_run = any(timing.config == other.best for timing in self.timings)
        return has_run and other.configs == self.configs

    def to_json(self) -> Json:
        members = self._asdict()
        if not self.compile_seconds:  # so that a stored record stays as it is
            del members["compile_seconds"]
        return members

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        """Parses a record. Raises ValueError unless it is well formed."""
        try:
            timings = [Timing(*each) for each in sent["timings"]]
            failures = [FailedConfig(*each) for each in sent["failures"]]
            record = from_members(cls, sent | {"timings": timings, "failures": failures})
        except (LookupError, TypeError) as error:
            raise ValueError(f"not a tuning record: {error}") from error
        if not all(map(_has_its_types, [record, *timings, *failures])):
            raise ValueError("a member of the tuning record has the wrong type, or is negative")
        named = sorted(each[0] for each in (*timings, *failures))
        if record.configs > MAX_LISTED or named != list(range(record.configs)):
            raise ValueError(f"a tuning record must name each of up to {MAX_LISTED} configs once")
        if all(each.config != record.best for each in timings):
            raise ValueError("the best config of a tuning record must have a timing")
        return record


class LocalRecord(NamedTuple):
    record: TuningRecord
    written_at: float
    is_shared: bool  # whether the server has it too

    def to_bytes(self, key: Key) -> bytes:
        line = canonical_json(self._asdict() | {"key": key, "record": self.record.to_json()})
        return b"\n".join([_FIRST_LINE, hashlib.sha256(line).hexdigest().encode(), line])

    @classmethod
    def from_bytes(cls, stored: bytes, key: Key) -> Self | None:
        """Parses a stored record, or gives None if it is damaged."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            first_line, checksum, line = stored.split(b"\n")
            is_whole = checksum == hashlib.sha256(line).hexdigest().encode()
            if first_line == _FIRST_LINE and is_whole and (said := json.loads(line))["key"] == key:
                record = TuningRecord.from_json(said["record"])
                return cls(record, float(said["written_at"]), bool(said["is_shared"]))
        return None


def _has_its_types(fields: Any) -> bool:
    def fits(value: Json, kind: object) -> bool:
        if kind in (int, float):
            return type(value) in (int, kind) and 0 <= value < math.inf
        return kind is not str or isinstance(value, str)

    return all(map(fits, fields, type(fields).__annotations__.values()))
