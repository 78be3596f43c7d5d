"""One sweep of a `@triton.autotune`. While it waits for a worker, it sends later configs ahead."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from cukiln import _log
from cukiln._compile.triton_values import Ahead, Send, sweep_ahead
from cukiln._compile.working_set import unlisted
from cukiln._hooks.shared_triton_sweeps import SharedSweep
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

    def __init__(self, tuner: Any, configs: list[Any] | None, shared: SharedSweep | None) -> None:
        """`configs` is None for a tuner that we do not know. `shared` is None if sharing is off."""
        self.tuner = tuner
        self._configs, self._shared = configs or [], shared
        self._position = 0
        self._launch: Launch | None = None  # only during `bench`, since it holds tensors
        self._count = SweepCount()
        self._seconds = 0.0
        self._ahead = Ahead(TaskPool(), self._send_later_configs)
        self._may_send = True

    @property
    def may_store_timings(self) -> bool:
        return not (self._shared and self._configs) or self._shared.reason in _SAME_ON_EVERY_RANK

    def bench(self, launch: Launch, config: Any, stock: Callable[[], Any]) -> Any:
        is_next = self._position < len(self._configs) and self._configs[self._position] is config
        if not (is_next and launch.is_known()):
            self._configs = []
        try:
            times = self._timed(launch, stock)
        except BaseException:
            self._drop_lookups()
            if self._shared:
                self._report()
            raise
        self._position += 1
        is_last = self._position >= len(self._configs)
        if self._shared and self._configs:
            self._shared.end_config(self._position - 1)
            if is_last:
                self._shared.end(self._count.seconds)
        if is_last:
            self._drop_lookups()
        self._report()
        return times

    def measure(self, measurement: Measurement) -> Any:
        if not (self._shared and self._configs and self._launch):
            return measurement.run()
        # While a recorded winner compiles, nothing else is worth sending.
        may_send, self._may_send = self._may_send, False
        self._shared.look_up(self._launch, self._configs, measurement)
        self._may_send = may_send and self._shared.outcome != "shared"
        with unlisted() if self._shared.is_recording else contextlib.nullcontext():
            try:
                return self._shared.measure(self._position, measurement)
            finally:
                if self._position == len(self._configs) - 1:
                    self._shared.confirm_code(self._launch, self._configs)

    def skip(self) -> None:
        if self._shared:
            self._count.report("not_recorded", SweepReason.STORED_BY_TRITON)

    def _timed(self, launch: Launch, stock: Callable[[], Any]) -> Any:
        self._launch, started, token = launch, time.monotonic(), sweep_ahead.set(self._ahead)
        try:
            return stock()
        finally:
            sweep_ahead.reset(token)
            self._launch = None
            self._seconds += time.monotonic() - started
            self._count.seconds = max(0, self._seconds - self._ahead.compile_seconds)

    def _send_later_configs(self, send: Send) -> None:
        """An error here is no loss: Triton runs the same steps when the config's turn comes."""
        if not (self._may_send and (launch := self._launch)):
            return
        self._may_send = False
        with _log.swallowing("sending a sweep ahead"), previewing():
            for config in self._configs[self._position + 1 :]:
                if launch.has_hook(config):
                    continue
                specialization = launch.specialize(config)
                if specialization.kernel is None and (module := ir_of(specialization)):
                    send(specialization.options, module)

    def _drop_lookups(self) -> None:
        self._ahead.pool.close()
        self._ahead.lookups.clear()

    def _report(self) -> None:
        if not (shared := self._shared):
            self._count.report("off")
        elif not self._configs:
            self._count.report("not_recorded", SweepReason.UNKNOWN_TUNER)
        else:
            self._count.report(shared.outcome, shared.reason, shared.saved_seconds)
