"""One request to the server. If it outlasts the wait budget, this machine's compiler races it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

from cukiln._budget import WaitBudget, as_good_as
from cukiln._lookups import Fault, Hit
from cukiln._transport.api import Api, Progress
from cukiln._transport.remote import Remote, too_slow
from cukiln_core.reasons import Reason
from cukiln_core.requests import Key, Request
from cukiln_core.values import Json

# With less of a head start than this, a race shows which way is the quicker.
_FAIR_START_SECONDS = 0.5
# A hit from a nearby server takes less, and a compile takes more.
_AT_ONCE_SECONDS = 0.05
_WHILE_QUEUED = {"queued": "no worker has begun", "refused": "the server has no room for it"}


class Fetch:
    def __init__(
        self,
        remote: Remote,
        budget: WaitBudget,
        request: Request,
        keys: Sequence[Key],
        query: Callable[[], Json],
        bypass_breaker: bool,
    ) -> None:
        """The first of `keys` is the request's own. An entry under any of them will do.

        `query` is called only if the request has to be compiled.
        """
        self._remote = remote
        self._budget = budget
        self._bypass_breaker = bypass_breaker
        self._progress: Progress = "running"
        self._started_at = self._race_started_at = math.inf
        self._useful_until = math.inf  # set once the race is lost

        def look_up_or_compile(api: Api) -> Hit:
            self._started_at = time.monotonic()
            if cached := next(filter(None, map(api.look_up, keys)), None):
                return Hit(cached, "hit")
            hit = api.compile(request, keys[0], query(), self._on_progress)
            if time.monotonic() <= self._useful_until < math.inf:
                budget.restore()  # the server is as quick as this machine again
            return hit

        self.task = remote.task(look_up_or_compile, bypass_breaker)

    def wait(self, meanwhile: Callable[[], None] | None = None) -> "Hit | Fault | Fetch":
        """Gives itself if the budget has run out: the race is then on."""
        try:
            if meanwhile and not self.task.start().wait(_AT_ONCE_SECONDS):
                meanwhile()
            is_done = self._remote.wait(self.task, self._bypass_breaker)
        except BaseException:
            self.abandon()
            raise
        if not is_done:
            self._race_started_at = time.monotonic()
            return self
        if isinstance(found := self.task.result(), Hit):
            self._budget.pay_back(found.cached)
        return found

    def has_won(self) -> bool:
        return self.task.wait(0) and isinstance(self.task.result(), Hit)

    def end_race(self) -> Hit | Fault:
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
        elif is_fair and found.outcome != "hit":
            self._budget.restore()
        else:
            self._budget.charge(self._race_started_at)
            self._budget.pay_back(found.cached)
        return found

    def abandon(self) -> None:
        """Frees its thread and connection at the server's next word, unless a race has ended."""
        if self._useful_until == math.inf:
            self._useful_until = 0

    def _on_progress(self, progress: Progress) -> None:
        self._progress = progress
        if time.monotonic() > self._useful_until:
            raise self._lateness().as_error()  # the job itself goes on

    def _lateness(self) -> Fault:
        if detail := _WHILE_QUEUED.get(self._progress):
            return Fault(Reason.QUEUE_TOO_LONG, detail)
        return too_slow()


@contextlib.contextmanager
def abandoning(lookup: object) -> Iterator[None]:
    try:
        yield
    finally:
        if isinstance(lookup, Fetch):
            lookup.abandon()
