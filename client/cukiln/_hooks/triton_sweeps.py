"""One sweep of a `@triton.autotune`. While it waits for a worker, it sends later configs ahead."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from cukiln import _log
from cukiln._compile.triton_values import Ahead, Send, sweep_ahead
from cukiln._compile.working_set import unlisted
from cukiln._hooks.shared_triton_sweeps import SharedTritonSweep
from cukiln._run_log import SweepCount
from cukiln._tasks import TaskPool
from cukiln_compilers.triton.launch import Launch
from cukiln_compilers.triton.preview import ir_of, previewing
from cukiln_compilers.triton.tuning import Measurement
from cukiln_core.tuning import SweepReason

# If only some ranks stored their timings, they would later skip a sweep in which the others wait.
_SAME_ON_EVERY_RANK = (SweepReason.OWN_TIMER, SweepReason.HOOK, SweepReason.UNKNOWN_CODE)


class TritonSweep:
    """Triton times each config in turn, on the program's thread, and then picks the quickest."""

    def __init__(self, configs: list[Any] | None, shared: SharedTritonSweep | None) -> None:
        """`configs` is None for a tuner that we do not know. `shared` is None if sharing is off."""
        self._configs, self._shared = configs or [], shared
        self._is_known = configs is not None
        self._position = -1  # of the config that is being timed, or was timed last
        self._launch: Launch | None = None  # only during `bench`, since it holds tensors
        self._count = SweepCount()
        self._seconds = 0.0
        self._ahead = Ahead(TaskPool(), self._send_later_configs)
        self._has_sent_ahead = False
        if shared and not self._is_known:  # it may never call `_bench`
            self._report()

    @property
    def may_store_timings(self) -> bool:
        return not (self._shared and self._is_known) or self._shared.reason in _SAME_ON_EVERY_RANK

    def bench(self, launch: Launch, config: Any, stock: Callable[[], Any]) -> Any:
        self._position += 1
        self._is_known = self._is_current(config) and launch.is_known()
        self._launch, started, token = launch, time.monotonic(), sweep_ahead.set(self._ahead)
        has_failed = True
        try:
            times, has_failed = stock(), False
            return times
        finally:
            sweep_ahead.reset(token)
            self._launch = None
            self._seconds += time.monotonic() - started
            self._count.seconds = max(0, self._seconds - self._ahead.compile_seconds)
            if has_failed or self._is_last:
                self._ahead.pool.close()
                self._ahead.lookups.clear()
            if self._shared or not has_failed:
                self._report()

    def measure(self, measurement: Measurement) -> Any:
        if not ((shared := self._shared) and self._is_known and (launch := self._launch)):
            return measurement.run()
        shared.look_up(launch, self._configs, measurement)
        try:
            with unlisted() if shared.is_recording else contextlib.nullcontext():
                return shared.measure(launch, self._position, measurement)
        finally:
            if self._is_last:
                shared.confirm_code(launch, self._configs)

    def end_config(self, config: Any, times: Any) -> None:
        if not self._shared:
            return
        self._is_known = self._is_current(config)
        if self._is_known:
            self._shared.end_config(self._position, times)
            if self._is_last:
                self._shared.end(self._count.seconds)
        self._report()

    def skip(self) -> None:
        if self._shared:
            self._count.report("not_recorded", SweepReason.STORED_BY_TRITON)

    @property
    def _is_last(self) -> bool:
        return self._position == len(self._configs) - 1

    def _is_current(self, config: Any) -> bool:
        is_listed = self._is_known and 0 <= self._position < len(self._configs)
        return is_listed and self._configs[self._position] is config

    def _send_later_configs(self, send: Send) -> None:
        """An error here is no loss: Triton runs the same steps when the config's turn comes."""
        needs_only_winner = self._shared and self._shared.is_taking
        if self._has_sent_ahead or needs_only_winner or not self._is_known or not self._launch:
            return
        self._has_sent_ahead, launch = True, self._launch
        with _log.swallowing("sending a sweep ahead"), previewing():
            for config in self._configs[self._position + 1 :]:
                if launch.has_hook(config):
                    continue
                specialization = launch.specialize(config)
                if specialization.kernel is None and (module := ir_of(specialization)):
                    send(specialization.options, module)

    def _report(self) -> None:
        if not (shared := self._shared):
            self._count.report("off")
        elif not self._is_known:
            self._count.report("not_recorded", SweepReason.UNKNOWN_TUNER)
        else:
            self._count.report(shared.outcome, shared.reason, shared.saved_seconds)
