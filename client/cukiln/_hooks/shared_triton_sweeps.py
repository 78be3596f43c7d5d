"""Answers the timer of a Triton sweep from a tuning record, or records what it measures."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.arguments import describe_argument
from cukiln._compile.boundary import Boundary
from cukiln._compile.gpu_model import describe_gpu
from cukiln._compile.triton import selector_for
from cukiln._compile.triton_values import Imported
from cukiln._compile.tuning import TuningLookup, reason_for, require_shareable
from cukiln._run_log import SweepOutcome
from cukiln_compilers.triton import tuning
from cukiln_compilers.triton.capture import current_mode
from cukiln_compilers.triton.launch import Launch
from cukiln_core.tuning import FailedConfig, SweepReason
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._compile.session import Session


class SharedTritonSweep:
    def __init__(self, boundary: Boundary, triton: Imported, hook: object) -> None:
        """`hook` is our own `add_stages`."""
        self._boundary, self._triton, self._hook = boundary, triton, hook
        self.outcome: SweepOutcome = "not_recorded"
        self.reason: SweepReason | None = SweepReason.UNFINISHED
        self.saved_seconds: float | None = None
        self._has_looked = False
        self._lookup: TuningLookup | None = None  # for as long as the sweep may be recorded
        self._kernel = ""
        self._identity: tuning.Identity  # once there is a lookup
        self._results: list[tuning.Times | FailedConfig] = []  # measured, or from the record
        self._given: list[tuning.Times] = []  # the very lists that the tuner has got
        self._winner: Any = None  # the record's best config, unless it has failed to load

    @property
    def is_recording(self) -> bool:
        return bool(self._lookup)

    @property
    def is_taking(self) -> bool:
        return self._winner is not None

    def look_up(
        self, launch: Launch, configs: Sequence[Any], measurement: tuning.Measurement
    ) -> None:
        """Takes the record, if there is one and its winner loads on this GPU."""
        if self._has_looked:
            return
        self._has_looked, self._kernel = True, launch.name
        try:
            require_shareable(configs)
            timer = measurement.identity()
            self._identity = tuning.identity_of(launch, configs, self._hook)
            described = [*describe_gpu(), describe_argument([timer, self._identity])]
        except Exception as error:  # if the kernel is at fault, Triton's own compile will say so
            self._give_up(reason_for(error))
            return
        lookup: TuningLookup | SweepReason = self._boundary.run(
            lambda session: self._find(session, launch.target, described),
            lambda: SweepReason.CACHE_FAULT,
        )
        if isinstance(lookup, SweepReason):
            self._give_up(lookup)
            return
        self._lookup = lookup
        if (record := lookup.record) and record.configs == len(configs):
            self._winner = configs[record.best]
            if not tuning.can_run(launch, self._winner):
                self._winner = None
                return
            self._boundary.run(lambda s: s.tuning.count_use(lookup.key, record), lambda: None)
            recorded = tuning.times_of(record) | {each.config: each for each in record.failures}
            self._results = [recorded[position] for position in range(record.configs)]
            self._lookup, self.saved_seconds = None, record.seconds
            self.outcome, self.reason = "shared", None

    def measure(self, launch: Launch, position: int, measurement: tuning.Measurement) -> Any:
        if self.outcome == "shared":
            if isinstance(result := self._results[position], FailedConfig):
                raise tuning.error_of(result)
            if launch.around_timer:  # which may look at what a launch has written
                launch.run_once(self._winner)
            return [*result]
        try:
            times = measurement.run()
        except tuning.CONFIG_ERRORS as error:
            if tuning.is_transient(error):
                _log.debug("the sweep lost a config to %s", error)
                self._give_up(SweepReason.TRANSIENT_FAILURE)
            self._results.append(tuning.failure_of(position, error))
            raise
        if isinstance(times, list):
            self._results.append([*times])
        return times

    def confirm_code(self, launch: Launch, configs: Sequence[Any]) -> None:
        """Call it in the last config's turn, to see that the code in the key is what was timed."""
        try:
            if self._lookup:
                tuning.require_timed(launch, configs, self._identity)
        except Exception as error:
            self._give_up(reason_for(error))

    def end_config(self, position: int, times: Any) -> None:
        """Gives up unless the tuner has got `times` from one call of the timer, unchanged."""
        if not self._has_looked or (self._lookup and len(self._results) != position + 1):
            self._has_looked = True
            self._give_up(SweepReason.OWN_TIMER)
        elif self._lookup:
            is_failed = isinstance(measured := self._results[position], FailedConfig)
            if type(times) is list and times == ([math.inf] * 3 if is_failed else measured):
                self._given.append(times)
            else:
                self._give_up(SweepReason.OWN_TIMER)

    def end(self, seconds: float) -> None:
        """Call it before Triton compares the times. `seconds` is what timing them took."""
        if self._lookup:
            self._boundary.run(
                lambda session: self._record(session, seconds),
                lambda: self._give_up(SweepReason.CACHE_FAULT),
            )

    def _find(self, session: "Session", target: str, described: Json) -> TuningLookup | SweepReason:
        session.working_set.recognize(self._kernel, target, current_mode())
        return session.tuning.look_up(selector_for(self._triton), described)

    def _record(self, session: "Session", seconds: float) -> None:
        assert self._lookup
        try:
            ours = tuning.record_of(self._results, self._kernel, self._lookup.compiler, seconds)
        except (ValueError, TypeError, IndexError) as error:
            _log.swallow(error, "recording a sweep")
            self._give_up(SweepReason.NO_TIMINGS)
            return
        if (used := session.tuning.add(self._lookup, ours)) != ours:
            # In place, since Triton holds these lists and has yet to compare them.
            recorded = tuning.times_of(used)
            for position, times in enumerate(self._given):
                if math.isfinite(times[0]):
                    times[:] = recorded.get(position, [math.inf] * 3)
        self.outcome, self.reason = "recorded", None

    def _give_up(self, reason: SweepReason) -> None:
        if self.reason is SweepReason.UNFINISHED:
            self._lookup, self.reason = None, reason
