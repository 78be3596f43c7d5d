"""One sweep of a `@triton.autotune`.

Triton times each config in turn, on the program's thread, and then picks the quickest. While one
config waits for a worker, the later ones are sent ahead. With shared tuning a record answers the
timer, or what the timer measures becomes a record.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from cukiln_compilers.sweeps import SweepDescription, describe_argument
from cukiln_compilers.triton import TritonSweepReason, tuning
from cukiln_compilers.triton.capture import Hooked, current_mode
from cukiln_compilers.triton.compilation import running_sweep
from cukiln_compilers.triton.launch import Launch
from cukiln_compilers.triton.preview import ir_of, previewing
from cukiln_core import log
from cukiln_core.errors import CannotCache
from cukiln_core.requests import Label
from cukiln_core.tuning import FailedConfig, SweepReason, TuningRecord

# If only some ranks stored their timings, they would later skip a sweep in which the others wait.
_SAME_ON_EVERY_RANK = (SweepReason.OWN_TIMER, SweepReason.HOOK, SweepReason.UNKNOWN_CODE)
_FAILED = [math.inf] * 3


class TritonSweep:
    def __init__(self, hooked: Hooked, configs: list[Any] | None) -> None:
        """`configs` is None for a tuner that we do not know."""
        self._hooked, self._configs, self._is_known = hooked, configs or [], configs is not None
        self._sweep, self.batch = hooked.cache.sweep(hooked.selector), hooked.cache.batch()
        self._position = -1  # of the config that is being timed, or was timed last
        self._launch: Launch | None = None  # only during `bench`, since it holds tensors
        self._seconds = self.compile_seconds = 0.0
        self._has_previewed = self._has_looked = False
        self._kernel = ""
        self._identity: tuning.Identity  # once the sweep has been described
        self._results: list[tuning.Times | FailedConfig] = []  # measured, or from the record
        self._given: list[tuning.Times] = []  # the very lists that the tuner has got
        self._winner: Any = None  # the best config of the record that has been taken
        if self._sweep.is_shared and not self._is_known:  # it may never call `_bench`
            self._report()

    @property
    def may_store_timings(self) -> bool:
        is_followed = self._sweep.is_shared and self._is_known
        return not is_followed or self._sweep.reason in _SAME_ON_EVERY_RANK

    def bench(self, launch: Launch, config: Any, stock: Callable[[], Any]) -> Any:
        self._position += 1
        self._is_known = self._is_current(config) and launch.is_known()
        self._launch, started, token = launch, time.monotonic(), running_sweep.set(self)
        has_failed = True
        try:
            times, has_failed = stock(), False
            return times
        finally:
            running_sweep.reset(token)
            self._launch = None
            self._seconds += time.monotonic() - started
            self._sweep.seconds = max(0, self._seconds - self.compile_seconds)
            if has_failed or self._is_last:
                self.batch.close()
            if self._sweep.is_shared or not has_failed:
                self._report()

    def measure(self, measurement: tuning.Measurement) -> Any:
        if not (self._sweep.is_shared and self._is_known and (launch := self._launch)):
            return measurement.run()
        if not self._has_looked:
            self._has_looked = True
            self._find_record(launch, measurement)
        if self._winner is not None:
            if isinstance(result := self._results[self._position], FailedConfig):
                raise tuning.error_of(result)
            if launch.around_timer:  # which may look at what a launch has written
                launch.run_once(self._winner)
            return [*result]
        try:
            return self._time(measurement)
        finally:
            if self._is_last and self._sweep.is_recording:
                self._confirm_code(launch)

    def end_config(self, config: Any, times: Any) -> None:
        if not self._sweep.is_shared:
            return
        self._is_known = self._is_current(config)
        if self._is_known and (self._sweep.is_recording or not self._has_looked):
            self._has_looked = True
            if not self._is_as_measured(times):
                self._sweep.give_up(SweepReason.OWN_TIMER)
            self._given.append(times)
            if self._is_last and (others := self._sweep.record(self._record_of)):
                self._adopt(others)
        self._report()

    def skip(self) -> None:
        if self._sweep.is_shared:
            self._sweep.give_up(TritonSweepReason.STORED_BY_TRITON)
            self._sweep.report()

    def preview_later_configs(self, send: Callable[[Any, Any, Any], None]) -> None:
        """Sends the IR of each later config ahead.

        An error here is no loss: Triton runs the same steps when the config's turn comes.
        """
        needs_only_winner = self._winner is not None
        if self._has_previewed or needs_only_winner or not self._is_known or not self._launch:
            return
        self._has_previewed, launch = True, self._launch
        with log.swallowing("sending a sweep ahead"), previewing():
            for config in self._configs[self._position + 1 :]:
                if launch.has_hook(config):
                    continue
                specialization = launch.specialize(config)
                if specialization.kernel is None and (module := ir_of(specialization)):
                    send(specialization.source, specialization.options, module)

    @property
    def _is_last(self) -> bool:
        return self._position == len(self._configs) - 1

    def _is_current(self, config: Any) -> bool:
        is_listed = self._is_known and 0 <= self._position < len(self._configs)
        return is_listed and self._configs[self._position] is config

    def _find_record(self, launch: Launch, measurement: tuning.Measurement) -> None:
        """Takes the record, if there is one and its winner loads on this GPU."""

        def describe() -> SweepDescription:
            self._kernel, timer = launch.name, measurement.identity()
            self._identity = tuning.identity_of(launch, self._configs, self._hooked)
            label = Label(launch.name, launch.target, current_mode())
            return SweepDescription([describe_argument([timer, self._identity])], label)

        def can_take(record: TuningRecord) -> bool:
            self._winner = self._configs[record.best]  # so that its compile previews no other
            if not tuning.can_run(launch, self._winner):
                self._winner = None
            return self._winner is not None

        if record := self._sweep.find(len(self._configs), describe, can_take):
            recorded = tuning.times_of(record) | {each.config: each for each in record.failures}
            self._results = [recorded[position] for position in range(record.configs)]

    def _time(self, measurement: tuning.Measurement) -> Any:
        try:
            with self._sweep.timing():
                times = measurement.run()
        except tuning.CONFIG_ERRORS as error:
            if tuning.is_transient(error):
                log.debug("the sweep lost a config to %s", error)
                self._sweep.give_up(SweepReason.TRANSIENT_FAILURE)
            self._results.append(tuning.failure_of(self._position, error))
            raise
        if isinstance(times, list):
            self._results.append([*times])
        return times

    def _confirm_code(self, launch: Launch) -> None:
        """Gives up unless the code in the key is what was timed."""
        try:
            tuning.require_timed(launch, self._configs, self._identity)
        except Exception as error:
            self._sweep.give_up(error)

    def _is_as_measured(self, times: Any) -> bool:
        """Says whether the tuner has got `times` from one call of the timer, unchanged."""
        if len(self._results) != self._position + 1:
            return False
        is_failed = isinstance(measured := self._results[-1], FailedConfig)
        return type(times) is list and times == (_FAILED if is_failed else measured)

    def _record_of(self, compiler: str) -> TuningRecord:
        try:
            return tuning.record_of(self._results, self._kernel, compiler, self._sweep.seconds)
        except (ValueError, TypeError, IndexError) as error:
            raise CannotCache(SweepReason.NO_TIMINGS) from error

    def _adopt(self, record: TuningRecord) -> None:
        """Changes the times in place, since Triton holds these lists and will compare them."""
        recorded = tuning.times_of(record)
        for position, times in enumerate(self._given):
            if math.isfinite(times[0]):
                times[:] = recorded.get(position, _FAILED)

    def _report(self) -> None:
        if not self._is_known:
            self._sweep.give_up(SweepReason.UNKNOWN_TUNER)
        self._sweep.report()
