"""Tells the server what it cannot see: local hits, fallbacks, and what the program used."""

import contextlib
import os
import sys
import threading
from collections import Counter, deque
from typing import Literal, get_args

from cukiln._compile.working_set import WorkingSet
from cukiln._faults import Faults
from cukiln._lookups import Fault
from cukiln._retries import retry
from cukiln._run_log import note_no_reply
from cukiln._tasks import start_thread
from cukiln._transport.api import Api
from cukiln._transport.remote import Remote
from cukiln_core.errors import CacheError
from cukiln_core.keys import Key
from cukiln_core.limits import MAX_FAILURE_CHARACTERS, MAX_REPORTED_FAILURES, SILENCE_SECONDS
from cukiln_core.mode import mode_name
from cukiln_core.reasons import Reason
from cukiln_core.replies import Outcome
from cukiln_core.requests import Assembly
from cukiln_core.values import Json

_UNSEEN_BY_SERVER = ("local_hit", "fallback")
_SEEN_BY_SERVER = ("hit", "joined", "compiled")
_BATCH_SECONDS, _BATCH_SECONDS_OF_A_CHILD = 5.0, 0.2
# For each of the last report's two tries, which hold up the exit. An export by label needs it.
_CLOSING_SECONDS, _CLOSING_SECONDS_OF_A_JOB = 0.25, 1.0
_OPTIONAL_SECONDS = 0.05
_MAX_UNSENT = 100_000  # so that a report stays under the limit on a request

_Use = Literal["prefetched", "tuning"]
_Kind = Outcome | _Use | Literal["failure"]
_Counted = tuple[_Kind, Reason | None, Key | None]


class UsageReporter:
    """A report that fails is kept and sent again. What is unsent at the end is said to be lost."""

    def __init__(
        self,
        remote: Remote,
        faults: Faults,
        working_set: WorkingSet,
        has_job_label: bool,
        has_bundles: bool,
    ) -> None:
        self._working_set = working_set
        self._reported_size = 0  # of the working set
        self._has_bundles = has_bundles
        self.is_optional = False  # if so, the last report gets only a moment
        self._remote = remote
        self._faults = faults
        self._has_job_label = has_job_label
        self._has_sender = False
        self._begin()

    def count(self, outcome: Outcome, reason: Reason | None, key: Key | None) -> None:
        self._working_set.add(key, outcome)
        if outcome in _UNSEEN_BY_SERVER or reason or self._has_grown:
            self._queue(outcome, reason, key)

    def count_use(self, kind: _Use, key: Key) -> None:
        self._queue(kind, None, key)

    def count_failure(self, kernel: str, route: str, assembly: Assembly, error: Exception) -> None:
        if len(self._failures) < MAX_REPORTED_FAILURES:
            about = {"route": route, "target": assembly.target, "mode": mode_name(assembly.mode)}
            log = f"{type(error).__name__}: {error}"[:MAX_FAILURE_CHARACTERS]
            text = {"kernel": kernel[:200], "log": log.encode(errors="replace").decode()}
            self._failures.append(about | text)
            self._queue("failure", None, None)

    def close(self) -> None:
        self._forget_the_parents()
        self._closed.set()
        seconds = _CLOSING_SECONDS_OF_A_JOB if self._has_job_label else _CLOSING_SECONDS
        outage, fault = self._remote.outage, None
        # A program that runs from bundles may well have no server, and has nothing to lose.
        is_from_bundles = self._has_bundles and not self._remote.was_asked
        is_optional = (self.is_optional or is_from_bundles) and not self._has_job_label
        seconds = _OPTIONAL_SECONDS if is_optional else seconds
        try:
            retry(
                lambda: self._send(seconds, outage), lambda _: not (outage or is_optional), tries=2
            )
        except CacheError as error:
            fault = Fault.of(error)
            note_no_reply()
        if self._dropped and not fault:
            fault = Fault(Reason.SERVER_AWAY, f"more than {_MAX_UNSENT:,} compiles were waiting")
        has_lost_counts = any(
            why or kind not in (*_SEEN_BY_SERVER, "failure") for kind, why, _ in [*self._unsent]
        )
        matters = self._has_job_label or not (outage or is_optional)
        if fault and matters and (has_lost_counts or self._dropped):
            self._faults.warn(fault, "usage was not reported, so `cukiln export` may miss kernels")

    @property
    def _has_grown(self) -> bool:
        return len(self._working_set) > self._reported_size

    def _queue(self, kind: _Kind, reason: Reason | None, key: Key | None) -> None:
        if self._remote.url:
            self._forget_the_parents()
            self._dropped += len(self._unsent) == _MAX_UNSENT
            self._unsent.append((kind, reason, key))
            if not self._has_sender:
                self._has_sender = True
                start_thread(self._keep_sending)

    def _begin(self) -> None:
        self._process = os.getpid()
        self._unsent: deque[_Counted] = deque(maxlen=_MAX_UNSENT)
        self._failures: list[Json] = []
        self._dropped = 0
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._has_sender = False

    def _forget_the_parents(self) -> None:
        if self._process != os.getpid():
            self._begin()

    def _keep_sending(self) -> None:
        # A child of multiprocessing, such as Inductor's, ends without closing anything.
        is_child = (module := sys.modules.get("multiprocessing")) and module.parent_process()
        while not self._closed.wait(_BATCH_SECONDS_OF_A_CHILD if is_child else _BATCH_SECONDS):
            with contextlib.suppress(CacheError):
                self._send(SILENCE_SECONDS, self._remote.outage)
            if not self._unsent:
                # A thread that stayed would make Python warn at each fork.
                self._has_sender = False
                if not self._unsent:
                    return

    def _send(self, seconds: float, outage: Fault | None) -> None:
        if not self._sending.acquire(timeout=seconds):
            raise _no_reply().as_error()
        try:
            batch = []
            with contextlib.suppress(IndexError):
                while True:
                    batch.append(self._unsent.popleft())
            if not batch:
                return
            size = len(self._working_set)
            used = self._working_set.to_json() if self._has_grown else None
            more = {"working_set": used, "failures": (failures := [*self._failures])}
            task = self._remote.task(lambda api: _report(api, batch, more, seconds), False)
            # By our own clock too, since the limits on each step of a request add up.
            said = outage or (task.result() if task.start().wait(2 * seconds) else _no_reply())
            if isinstance(said, Fault):
                self._unsent.extend(batch)
                raise said.as_error()
            self._reported_size = size
            del self._failures[: len(failures)]
        finally:
            self._sending.release()


def _report(api: Api, batch: list[_Counted], more: Json, seconds: float) -> None:
    def keys_of(wanted: str) -> Counter[Key | None]:
        return Counter(key for kind, _, key in batch if kind == wanted)

    report = {
        "outcomes": Counter(kind for kind, _, _ in batch if kind in _UNSEEN_BY_SERVER),
        "reasons": Counter(reason for _, reason, _ in batch if reason),
        "uses": keys_of("local_hit"),
    }
    newer = {kind: keys_of(kind) for kind in get_args(_Use)} | more
    newer = {name: member for name, member in newer.items() if member}
    try:
        api.call("/v1/reports", report | newer, seconds)
    except CacheError as error:
        if not (newer and error.reason is Reason.REFUSED):  # as by a server of release 1
            raise
        api.call("/v1/reports", report, seconds)


def _no_reply() -> Fault:
    return Fault(Reason.SERVER_SLOW, "a report has had no reply")
