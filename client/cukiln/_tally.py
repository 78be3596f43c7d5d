"""Counts what became of each compile, for `cukiln run` and for the server's statistics."""

import contextlib
import os
import threading
from collections import Counter, deque

from cukiln._remote import Remote
from cukiln_core.errors import CacheError
from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.replies import Outcome
from cukiln_core.values import canonical_json

RUN_LOG_VARIABLE = "_CUKILN_RUN_LOG"
_UNSEEN_BY_SERVER = ("local_hit", "fallback")
_BATCH_SECONDS = 5.0
# The most that statistics may add to a program's exit, for each of connecting and the reply.
_PARTING_SECONDS = 0.25
_MOST_UNSENT = 100_000  # so that a report stays under the limit on a request


class Tally:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._process = os.getpid()
        self._unsent: deque[tuple[Outcome, Reason | None, Key | None]] = deque(maxlen=_MOST_UNSENT)
        self._timer: threading.Timer | None = None

    def count(self, outcome: Outcome, reason: Reason | None, key: Key | None = None) -> None:
        if run_log := os.environ.get(RUN_LOG_VARIABLE):
            # Appended at once, so that a process that is killed has still been counted.
            with contextlib.suppress(OSError), open(run_log, "ab", buffering=0) as file:
                file.write(canonical_json([outcome, reason]) + b"\n")
        if self._remote.url and (outcome in _UNSEEN_BY_SERVER or reason):
            self._forget_the_parents()
            self._unsent.append((outcome, reason, key))
            if self._timer is None:
                self._timer = timer = threading.Timer(_BATCH_SECONDS, self.send)
                timer.daemon = True
                with contextlib.suppress(RuntimeError):  # at exit, which sends the batch anyway
                    timer.start()

    def send(self) -> None:
        self._forget_the_parents()
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
        batch = []
        with contextlib.suppress(IndexError):
            while True:
                batch.append(self._unsent.popleft())
        if not batch:
            return
        report = {
            "outcomes": Counter(outcome for outcome, _, _ in batch if outcome in _UNSEEN_BY_SERVER),
            "reasons": Counter(reason for _, reason, _ in batch if reason),
            "uses": Counter(key for outcome, _, key in batch if outcome == "local_hit"),
        }
        if self._remote.is_away:
            self._unsent.extend(batch)
            return
        # Insisting keeps a slow reply to this impatient call from counting as an outage.
        with contextlib.suppress(CacheError), self._remote.reach(insist=True) as api:
            api.call("/v1/reports", report, _PARTING_SECONDS)

    def _forget_the_parents(self) -> None:
        if self._process != os.getpid():
            self._process, self._timer = os.getpid(), None
            self._unsent.clear()
