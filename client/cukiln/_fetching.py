"""One request to the server. If it outlasts the wait budget, this machine's compiler races it."""

import math
import os
import time
from collections.abc import Callable, Sequence

from cukiln._faults import Waiting, tolerable_server_seconds
from cukiln._session import Session
from cukiln._tasks import start_thread
from cukiln._transport.api import Api, Grant, Hit, Progress
from cukiln._uploads import Lease
from cukiln_compilers.framework import Query, Selection, Served
from cukiln_core import log
from cukiln_core.entries import CachedResult
from cukiln_core.errors import Fault, Reason
from cukiln_core.replies import LeaseWanted
from cukiln_core.requests import Key, Request, is_shared
from cukiln_core.values import Json

# With less of a head start than this, a race shows which way is the quicker.
_FAIR_START_SECONDS = 0.5
# A hit from a nearby server takes less, and a compile takes more.
_AT_ONCE_SECONDS = 0.05
# A lease that is not released lapses soon anyway.
_RELEASE_SECONDS = 1.0
_POLL_SECONDS = 0.2
_WHILE_QUEUED = {"queued": "no worker has begun", "refused": "the server has no room for it"}


def take_prefetched(session: Session, keys: Sequence[Key], is_checked_here: bool) -> Served | None:
    """Gives a prefetched entry under one of these keys, if any, and keeps the prefetch going."""
    cached = next(filter(None, map(session.prefetch.take, keys)), None)
    session.prefetch.start()
    if not cached:
        return None
    if not is_checked_here:
        session.usage.count_use("prefetched", cached.key)
    session.cache.store(cached)
    return Served(cached, "hit", is_uncounted=is_checked_here)


class Fetch:
    """Asks the server for one entry, in the background."""

    def __init__(
        self,
        session: Session,
        selection: Selection,
        request: Request,
        keys: Sequence[Key],
        query: Query,
        lease_wanted: LeaseWanted | None,
    ) -> None:
        """Prepares the request, and sends nothing yet.

        The first of `keys` is the request's own. An entry under any of them will do.
        """
        self._session, self._selection = session, selection
        self._timeout, self._patience = query.timeout, query.patience
        self._is_checked_here = selection.selector.compiler.is_checked_by_client
        self._request, self._keys, self._budget = request, keys, session.budget
        self.lease_wanted = lease_wanted
        self._lease: Lease | None = None
        self._is_abandoned = self._has_progress = self._is_holder_slow = False
        self.has_timed_out = False  # while another client had the lease
        has_compiler = bool(selection.own or selection.can_retry_with_own)
        self._waiting = Waiting.of(has_compiler and not session.faults.strict)
        self._progress: Progress = "running"
        self._started_at = self._race_started_at = math.inf
        self._useful_until = math.inf  # set once the race is lost
        self.task = session.link.task(self._look_up_or_compile, self._waiting)

    @property
    def is_racing(self) -> bool:
        return self._race_started_at < math.inf

    def wait(self, meanwhile: Callable[[], None] | None) -> Served | Lease | Fault:
        """Waits for the server's answer.

        If the budget runs out, the request goes on and `is_racing`.
        """
        key = self._keys[0]
        if meanwhile and not self.task.start().wait(_AT_ONCE_SECONDS):
            meanwhile()
        self._is_holder_slow = bool(self._patience) and not self._wait_for_the_holder()
        if self._is_holder_slow or not self._session.link.wait(self.task, self._waiting):
            self._race_started_at = time.monotonic()
            log.debug("%s: the wait for the server is over; compiling here as well", key)
            return self._out_of_time()
        if isinstance(found := self.task.result(), Hit):
            log.debug("%s: the server says %s", key, found.outcome)
            self._budget.pay_back(found.cached)
            return self._keep(found)
        if isinstance(found, Lease):
            log.debug("%s: this process has the lease", key)
            if self.lease_wanted == "if_no_worker":
                self._session.toolchains.note_no_worker(self._selection)
            return found
        log.debug("%s: %s", key, found)
        if found.reason is Reason.NO_WORKER:
            if self._timeout and time.monotonic() - self._started_at >= self._timeout:
                self.has_timed_out = True
                return found
            self._session.toolchains.note_no_worker(self._selection)
        return self._explained(found)

    def has_heard(self) -> bool:
        """Says whether the server has answered, or has said that someone else is at work."""
        return self._has_progress or self.task.wait(0)

    def stored(self) -> Served | None:
        """Starts no compile. A fault is only a miss, since the next request will meet it."""
        cached = self._session.link.ask(lambda api: api.look_up(self._keys[0]))
        if not isinstance(cached, CachedResult):
            return None
        self._budget.pay_back(cached)
        return self._keep(Hit(cached, "hit"))

    def keep_looking(self) -> None:
        """Looks in the background for the entry of a job that has outlived the timeout.

        A second request to compile would start the job again if it had failed meanwhile.
        """

        def poll(api: Api) -> Hit | Lease | Fault:
            while not self._is_abandoned:
                if cached := api.look_up(self._keys[0]):
                    return Hit(cached, "compiled")
                time.sleep(_POLL_SECONDS)
            return self._out_of_time()

        self.task = self._session.link.task(poll)
        start_thread(self.task.run)  # with no thread to spare, the job simply never wins

    def has_won(self) -> bool:
        return self.task.wait(0) and isinstance(self.task.result(), Hit)

    def end_race(self) -> Served | Lease | Fault:
        """Gives the server's answer, or its fault.

        Call it when the server has won, or when the compile here is done.
        """
        now, started_at = time.monotonic(), min(self._started_at, self._race_started_at)
        is_fair = self._race_started_at - started_at < _FAIR_START_SECONDS
        if not self.has_won():
            self._useful_until = started_at + tolerable_server_seconds(now - self._race_started_at)
            if not self._budget.has_lost_a_race:  # a near miss is no fault, but is awaited once
                self.task.wait(max(0, self._useful_until - now))
        found = self.task.result() if self.task.wait(0) else self._lateness()
        if isinstance(found, Lease):
            return found
        if isinstance(found, Fault):
            self._budget.has_lost_a_race = True
            return self._explained(found)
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
        self._is_abandoned = True
        if self._lease:
            self._lease.release_if_unused()
            # The error that left it unused may be about to end the process.
            started = time.monotonic()
            self._lease.wait_for_release(min(_RELEASE_SECONDS, self._budget.left))
            self._budget.charge(started)

    def upload(self, lease: Lease, made: CachedResult) -> None:
        self._budget.allow_for(made)
        self._session.uploads.add(self._request, made.to_bytes(), lease, self._mode_query())

    def _wait_for_the_holder(self) -> bool:
        """Waits for another client that has the lease.

        Gives False if it is still at work when the patience ends, in strict mode too.

        This costs no budget, since a client that began a long compile earlier will end it earlier.
        """

        def has_a_holder() -> bool:
            return self._has_progress and self._progress == "running"

        def hears(seconds: float) -> bool:
            return self.task.wait(min(seconds, _AT_ONCE_SECONDS)) or has_a_holder()

        self.task.start()
        while not self._budget.wait(hears):
            if self._waiting is Waiting.WITHIN_BUDGET:
                return True
            hears(_AT_ONCE_SECONDS)
        return self.task.wait(self._patience) or not has_a_holder()

    def _look_up_or_compile(self, api: Api) -> Hit | Lease:
        self._started_at = time.monotonic()
        # A quick compile has a small request, and its reply gives a stored entry just as well.
        is_quick = self.lease_wanted == "always" or self._is_checked_here
        keys = self._keys[1:] if is_quick else self._keys
        if cached := next(filter(None, map(api.look_up, keys)), None):
            return Hit(cached, "hit")
        hit = api.compile(self._request, self._keys[0], self._query(), self._on_progress)
        if isinstance(hit, Grant):
            self._lease = lease = Lease(api, self._keys[0], hit.lease)
            if self._is_abandoned:
                lease.release_if_unused()
            return lease
        if hit.outcome == "compiled":
            self._session.toolchains.note_a_worker(self._selection)
        if time.monotonic() <= self._useful_until < math.inf:
            self._budget.restore()  # the server is as quick as this machine again
        return hit

    def _query(self) -> Json:
        given = {"timeout": self._timeout, "lease": self.lease_wanted}
        query = {name: value for name, value in given.items() if value} | self._mode_query()
        return query | self._session.working_set.query_for_a_miss()

    def _mode_query(self) -> Json:
        set_by = ",".join(filter(os.environ.get, self._selection.selector.mode_variables))
        return {"mode_set_by": set_by} if set_by else {}

    def _explained(self, fault: Fault) -> Fault:
        """Gives the server's earlier and fuller account if the fault is that no worker fits."""
        known = self._selection.server
        return known if fault.reason is Reason.NO_WORKER and isinstance(known, Fault) else fault

    def _keep(self, hit: Hit) -> Served:
        if hit.warning:
            self._session.faults.warn(hit.warning, "going on")
        if is_shared(self._request):
            self._session.cache.store(hit.cached)
        is_uncounted = self._is_checked_here and hit.outcome == "hit"
        return Served(hit.cached, hit.outcome, is_uncounted=is_uncounted)

    def _on_progress(self, progress: Progress) -> None:
        self._progress, self._has_progress = progress, True
        if time.monotonic() > self._useful_until:
            raise self._lateness().as_error()  # the job itself goes on

    def _lateness(self) -> Fault:
        if detail := _WHILE_QUEUED.get(self._progress):
            return Fault(Reason.QUEUE_TOO_LONG, detail)
        return self._out_of_time()

    def _out_of_time(self) -> Fault:
        if self._is_holder_slow:
            return Fault(Reason.HOLDER_SLOW, f"it has had {self._patience:g} s")
        return self._budget.fault()
