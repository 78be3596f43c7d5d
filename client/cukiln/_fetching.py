"""One request to the server. If it outlasts the wait budget, this machine's compiler races it."""

import math
import os
import time
from collections.abc import Callable, Sequence

from cukiln._faults import Waiting, as_good_as
from cukiln._session import Session
from cukiln._transport.api import Api, Hit, Progress
from cukiln_compilers.framework import Selection, Served
from cukiln_core import log
from cukiln_core.errors import Fault, Reason
from cukiln_core.requests import Key, Request, is_shared
from cukiln_core.values import Json

# With less of a head start than this, a race shows which way is the quicker.
_FAIR_START_SECONDS = 0.5
# A hit from a nearby server takes less, and a compile takes more.
_AT_ONCE_SECONDS = 0.05
_WHILE_QUEUED = {"queued": "no worker has begun", "refused": "the server has no room for it"}


def take_prefetched(session: Session, keys: Sequence[Key]) -> Served | None:
    """Also keeps the prefetch going."""
    cached = next(filter(None, map(session.prefetch.take, keys)), None)
    session.prefetch.start()
    if not cached:
        return None
    session.usage.count_use("prefetched", cached.key)
    session.cache.store(cached)
    return Served(cached, "hit")


class Fetch:
    def __init__(
        self,
        session: Session,
        selection: Selection,
        request: Request,
        keys: Sequence[Key],
        timeout: float | None,
    ) -> None:
        """The first of `keys` is the request's own. An entry under any of them will do."""
        self._session, self._selection, self._timeout = session, selection, timeout
        self._request, self._keys, self._budget = request, keys, session.budget
        has_compiler = bool(selection.own or selection.can_retry_with_own)
        self._waiting = Waiting.of(has_compiler and not session.faults.strict)
        self._progress: Progress = "running"
        self._started_at = self._race_started_at = math.inf
        self._useful_until = math.inf  # set once the race is lost
        self.task = session.link.task(self._look_up_or_compile, self._waiting)

    @property
    def is_racing(self) -> bool:
        return self._race_started_at < math.inf

    def wait(self, meanwhile: Callable[[], None] | None) -> Served | Fault:
        """If the budget runs out, the request goes on and `is_racing`."""
        key = self._keys[0]
        if meanwhile and not self.task.start().wait(_AT_ONCE_SECONDS):
            meanwhile()
        if not self._session.link.wait(self.task, self._waiting):
            self._race_started_at = time.monotonic()
            log.debug("%s: the wait for the server is over; compiling here as well", key)
            return self._budget.fault()
        if isinstance(found := self.task.result(), Hit):
            log.debug("%s: the server says %s", key, found.outcome)
            self._budget.pay_back(found.cached)
            return self._keep(found)
        log.debug("%s: %s", key, found)
        if found.reason is Reason.NO_WORKER:
            self._session.toolchains.note_no_worker(self._selection)
        if not (found.reason is Reason.NO_WORKER and self._selection.selector.is_optional):
            self._session.faults.raise_if_strict(found)
        return found

    def has_won(self) -> bool:
        return self.task.wait(0) and isinstance(self.task.result(), Hit)

    def end_race(self) -> Served | Fault:
        """Call it when the server has won, or when the compile here is done."""
        now, started_at = time.monotonic(), min(self._started_at, self._race_started_at)
        is_fair = self._race_started_at - started_at < _FAIR_START_SECONDS
        if not self.has_won():
            self._useful_until = started_at + as_good_as(now - self._race_started_at)
            if not self._budget.has_lost_a_race:  # a near miss is no fault, but is awaited once
                self.task.wait(max(0, self._useful_until - now))
        found = self.task.result() if self.task.wait(0) else self._lateness()
        if isinstance(found, Fault):
            self._budget.has_lost_a_race = True
            return found
        if is_fair and found.outcome != "hit":
            self._budget.restore()
        else:
            self._budget.charge(self._race_started_at)
            self._budget.pay_back(found.cached)
        return self._keep(found)

    def abandon(self) -> None:
        """Frees its thread and connection at the server's next word, unless a race has ended."""
        if self._useful_until == math.inf:
            self._useful_until = 0

    def _look_up_or_compile(self, api: Api) -> Hit:
        self._started_at = time.monotonic()
        if cached := next(filter(None, map(api.look_up, self._keys)), None):
            return Hit(cached, "hit")
        hit = api.compile(self._request, self._keys[0], self._query(), self._on_progress)
        if time.monotonic() <= self._useful_until < math.inf:
            self._budget.restore()  # the server is as quick as this machine again
        return hit

    def _query(self) -> Json:
        set_by = ",".join(filter(os.environ.get, self._selection.selector.mode_variables))
        given = {"timeout": self._timeout, "mode_set_by": set_by}
        return {k: v for k, v in given.items() if v} | self._session.working_set.query_for_a_miss()

    def _keep(self, hit: Hit) -> Served:
        if hit.warning:
            self._session.faults.warn(hit.warning, "going on")
        if is_shared(self._request):
            self._session.cache.store(hit.cached)
        return Served(hit.cached, hit.outcome)

    def _on_progress(self, progress: Progress) -> None:
        self._progress = progress
        if time.monotonic() > self._useful_until:
            raise self._lateness().as_error()  # the job itself goes on

    def _lateness(self) -> Fault:
        if detail := _WHILE_QUEUED.get(self._progress):
            return Fault(Reason.QUEUE_TOO_LONG, detail)
        return self._budget.fault()
