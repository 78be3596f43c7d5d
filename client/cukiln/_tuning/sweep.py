"""The one flow of shared tuning: look for a record and take it, or else time and record."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from enum import StrEnum

from cukiln._run_log import SweepOutcome, append_sweep
from cukiln._session import Session
from cukiln._tuning.gpu_model import describe_gpu
from cukiln._tuning.records import TuningLookup, TuningRecords
from cukiln._usage import compile_seconds, unlisted
from cukiln_compilers.framework import Cache, Selector
from cukiln_compilers.sweeps import SweepDescription
from cukiln_core import log
from cukiln_core.errors import CannotCache
from cukiln_core.limits import MAX_LISTED
from cukiln_core.tuning import SweepReason, TuningRecord
from cukiln_core.values import Json

# NVIDIA's sanitizer and profilers set these in the program that they run.
_TOOL_VARIABLES = r"CUDA_INJECTION64_PATH|NV_\w+_INJECTION_\w+|NV_COMPUTE_PROFILER_\w+"


class Sweep:
    """`Sweep`, in cukiln_compilers/sweeps.py, gives the contract of each method."""

    def __init__(self, cache: Cache, session: Session, selector: Selector) -> None:
        self._guard, self._session, self._selector = cache.guard, session, selector
        self._records = TuningRecords(session)
        self._id, self._began_at = os.urandom(8).hex(), time.time()
        self.is_shared = cache.tuning != "off"
        self.seconds = 0.0
        self.reason: StrEnum | None = SweepReason.UNFINISHED if self.is_shared else None
        self._outcome: SweepOutcome = "not_recorded" if self.is_shared else "off"
        self._taken: TuningRecord | None = None
        self._compile_seconds_before = compile_seconds.get()
        self._lookup: TuningLookup | None = None  # for as long as the sweep may be recorded

    @property
    def is_recording(self) -> bool:
        return bool(self._lookup)

    def find(
        self,
        configs: int,
        describe: Callable[[], SweepDescription],
        can_take: Callable[[TuningRecord], bool],
    ) -> TuningRecord | None:
        if self.reason is not SweepReason.UNFINISHED:
            return None
        try:
            _require_shareable(configs)
            description = describe()
            described = [*describe_gpu(description.stream), *description.parts]
        except Exception as error:  # if the kernel is at fault, its own compile will say so
            self.give_up(error)
            return None
        if description.label:
            self._session.working_set.recognize(description.label)
        self._guard(lambda: self._look_up(described), self._give_up_for_a_fault)
        if not ((lookup := self._lookup) and (record := lookup.record)):
            return None
        if record.configs != configs or not can_take(record):
            return None
        self._guard(lambda: self._records.count_use(lookup.key, record), lambda: None)
        self._end("shared")
        self._taken = record
        return record

    def timing(self) -> contextlib.AbstractContextManager[None]:
        return unlisted() if self._lookup else contextlib.nullcontext()

    def record(self, make: Callable[[str], TuningRecord]) -> TuningRecord | None:
        if not (lookup := self._lookup):
            return None

        def store() -> TuningRecord | None:
            try:
                ours = make(lookup.compiler)
            except CannotCache as obstacle:
                self.give_up(obstacle)
                return None
            # A run with the record still compiles the winner, which is taken to be an average one.
            compiling = compile_seconds.get() - self._compile_seconds_before
            ours = ours._replace(compile_seconds=round(compiling * (1 - 1 / ours.configs), 3))
            used = self._records.add(lookup, ours)
            self._end("recorded")
            return None if used == ours else used

        return self._guard(store, self._give_up_for_a_fault)

    def give_up(self, why: StrEnum | Exception) -> None:
        if isinstance(why, Exception):
            log.swallow(why, "sharing a sweep")
            named = why.reason if isinstance(why, CannotCache) else None
            why = named if isinstance(named, SweepReason) else SweepReason.UNKNOWN_CODE
        if self.is_shared and self.reason in (SweepReason.UNFINISHED, None):
            self._end("not_recorded", why)

    def report(self) -> None:
        taken = self._taken if self._outcome == "shared" else None
        seconds = (taken.seconds, taken.compile_seconds) if taken else (self.seconds, 0)
        append_sweep(self._id, self._began_at, self._outcome, self.reason, *seconds)

    def _look_up(self, described: Json) -> None:
        try:
            self._lookup = self._records.look_up(self._selector, described)
        except CannotCache as obstacle:
            self.give_up(obstacle)

    def _give_up_for_a_fault(self) -> None:
        self.give_up(SweepReason.CACHE_FAULT)

    def _end(self, outcome: SweepOutcome, reason: StrEnum | None = None) -> None:
        self._outcome, self.reason, self._lookup = outcome, reason, None


def _require_shareable(configs: int) -> None:
    if configs > MAX_LISTED:
        raise CannotCache(SweepReason.TOO_MANY_CONFIGS)
    tools = [name for name in os.environ if re.fullmatch(_TOOL_VARIABLES, name)]
    if tools or os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"):
        raise CannotCache(SweepReason.PROFILED, ", ".join(tools))
