"""Sends the configs of a `@triton.autotune` ahead, and answers its timings from a record."""

import contextlib
import contextvars
import time
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.arguments import Undescribable, describe_argument
from cukiln._compile.boundary import Boundary
from cukiln._compile.gpu_model import current_gpu
from cukiln._compile.triton import is_offered, selector_for
from cukiln._compile.triton_values import Imported, is_sending_ahead
from cukiln._compile.tuning import Sought
from cukiln._compile.working_set import unlisted
from cukiln._run_log import count_sweep
from cukiln_compilers.triton.capture import current_mode
from cukiln_compilers.triton.tuning import Search, Times, as_times, record_of, times_of
from cukiln_core.errors import CacheError
from cukiln_core.limits import MAX_LISTED

if TYPE_CHECKING:
    from cukiln._compile.session import Session


class TritonSweep:
    """Triton asks for each config's times in turn, and then picks the least."""

    def __init__(self, search: Search, boundary: Boundary, triton: Imported, shares: bool) -> None:
        self._search, self._boundary, self._triton, self._shares = search, boundary, triton, shares
        self._times: list[Times] = []
        self._seconds = 0.0
        self._sought = boundary.run(self._look_up, lambda: None) if shares else None
        self._recorded = self._usable_times()
        if not self._recorded and boundary.run(self._is_offered, lambda: False):
            with self._listing(), _log.swallowing("sending a sweep ahead"):
                contextvars.copy_context().run(self._send_ahead)

    def time_next(self) -> Any:
        if self._recorded:
            return self._recorded.pop(0)
        started = time.monotonic()
        with self._listing():
            measured = self._search.time(len(self._times))
        self._seconds += time.monotonic() - started
        self._times.append(measured := as_times(measured) if self._sought else measured)
        if len(self._times) == len(self._search.configs):
            is_recorded = self._sought and self._boundary.run(self._record, lambda: False)
            outcome: Any = "recorded" if is_recorded else "not_recorded" if self._shares else "off"
            count_sweep(outcome, self._seconds)
        return measured

    def _send_ahead(self) -> None:
        is_sending_ahead.set(True)
        self._search.compile_all()

    def _listing(self) -> contextlib.AbstractContextManager[None]:
        return unlisted() if self._sought else contextlib.nullcontext()

    def _is_offered(self, session: "Session") -> bool:
        self._recognize(session)
        return is_offered(session, self._triton)

    def _recognize(self, session: "Session") -> None:
        session.working_set.recognize(self._search.name, self._search.target, current_mode())

    def _look_up(self, session: "Session") -> Sought | None:
        self._recognize(session)
        try:
            if len(self._search.configs) > MAX_LISTED:
                raise Undescribable(f"it has over {MAX_LISTED:,} configs")
            described = [*current_gpu(), describe_argument(self._search.identity())]
            return session.tuning.look_up(selector_for(self._triton), described)
        except (CacheError, OSError, Undescribable) as error:
            _log.swallow(error, "looking for a tuning record")
            return None

    def _usable_times(self) -> list[Times]:
        key, _, record = self._sought or (None, None, None)
        if not (key and record and record.configs == len(self._search.configs)):
            return []
        can_run = False
        with _log.swallowing("compiling a recorded winner"):
            can_run = self._search.can_run(record.best)
        if not can_run:
            return []
        self._boundary.run(lambda session: session.tuning.count_use(key, record), lambda: None)
        count_sweep("shared", record.seconds)
        return times_of(record)

    def _record(self, session: "Session") -> bool:
        assert self._sought
        key, compiler, unusable = self._sought
        try:
            ours = record_of(self._times, self._search.name, compiler, self._seconds)
        except ValueError as error:
            _log.swallow(error, "recording a sweep")
            return False
        standing = session.tuning.add(key, ours, replaces=bool(unusable))
        is_adopted = standing != ours and ours.can_adopt(standing)
        session.tuning.count_use(key, standing if is_adopted else ours)
        if is_adopted:  # in place, since Triton holds these lists and has yet to compare them
            for measured, recorded in zip(self._times, times_of(standing), strict=True):
                measured[:] = recorded
        return True
