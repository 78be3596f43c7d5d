"""Tells the server what it cannot see: local hits, fallbacks, and what the program used."""

import contextlib
import hashlib
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import StrEnum
from typing import TYPE_CHECKING, Literal, NamedTuple

from cukiln._faults import Faults
from cukiln._local_cache import LocalCache
from cukiln._settings import Settings
from cukiln._tasks import is_multiprocessing_child, start_thread
from cukiln_compilers.framework import Served, Work
from cukiln_core import limits, log
from cukiln_core.errors import Fault, Reason
from cukiln_core.mode import mode_name
from cukiln_core.replies import Outcome
from cukiln_core.requests import Assembly, Key, Label
from cukiln_core.values import Json, canonical_json

if TYPE_CHECKING:
    from cukiln._transport.link import Link

_UNSEEN_BY_SERVER = ("local_hit", "fallback")
_SEEN_BY_SERVER = ("hit", "joined", "compiled")
_BATCH_SECONDS, _BATCH_SECONDS_OF_A_CHILD = 5.0, 0.2
# Each of the last report's two tries holds up the exit this long. A job gets longer, since an
# export by its label needs the report.
_CLOSING_SECONDS, _CLOSING_SECONDS_OF_A_JOB = 0.25, 1.0
_OPTIONAL_SECONDS = 0.05
_MAX_UNSENT = 100_000  # so that a report stays under the limit on a request
# After this many misses, another would hardly show what has changed.
_MAX_MISSES_FOLLOWED = 8

_Use = Literal["prefetched", "tuning"]
_Kind = Outcome | _Use | Literal["also_used", "failure"]


class _Counted(NamedTuple):
    kind: _Kind
    reason: StrEnum | None = None
    key: Key | None = None
    # These two describe a fallback, which the server could not look up by its key.
    labels: tuple[tuple[str, str], ...] = ()
    seconds: float = 0


# It is set from a worker's failure, which the server has recorded, until that compile is counted.
has_failed_on_a_worker = ContextVar("whether a worker has failed", default=False)
# What all of this thread's compiles so far would have taken without cuKiln. Each key counts once.
compile_seconds = ContextVar("seconds of compiles", default=0.0)
_is_listing = ContextVar("whether keys join the working set", default=True)


class WorkingSet:
    """What this program has used, so that its next run can be prefetched or compiled ahead."""

    def __init__(self, settings: Settings) -> None:
        self._is_on = bool(settings.prefetches and settings.url)
        self._shares_tuning = settings.tuning != "off"
        self.program: dict[str, str] = {}  # as the server knows it; empty until it is recognized
        self.entry_keys: dict[Key, None] = {}
        self.tuning_keys: dict[Key, None] = {}
        self._misses = 0
        self._followed_at = -1

    def __len__(self) -> int:
        return len(self.entry_keys) + len(self.tuning_keys)

    def recognize(self, first: Label) -> None:
        """Names the program by its script and first kernel, which outlast a move or an edit."""
        if self._is_on and not self.program:
            name = hashlib.sha256(canonical_json([name_of_main(), first.kernel])).hexdigest()
            # With shared tuning a run uses only the winners of its sweeps.
            variant = f"{first.target} {mode_name(first.mode)}"
            variant += " tuned" if self._shares_tuning else ""
            self.program = {"program": name, "variant": variant}

    def add(self, key: Key | None, outcome: Outcome) -> None:
        self._misses += outcome == "compiled"
        if key and outcome != "fallback" and _is_listing.get():
            self._list(key, self.entry_keys)

    def add_tuning(self, key: Key) -> None:
        self._list(key, self.tuning_keys)

    def query_for_a_miss(self) -> Json:
        """Gives the query that has the server compile the rest of this program ahead.

        Of the requests that are sent together, only one does.
        """
        position = len(self.entry_keys)
        if (
            not self.program
            or self._misses >= _MAX_MISSES_FOLLOWED
            or position == self._followed_at
        ):
            return {}
        self._followed_at = position
        return {"program": self.program["program"], "position": position}

    def to_json(self) -> Json:
        return self.program | {"entry_keys": [*self.entry_keys], "tuning_keys": [*self.tuning_keys]}

    def _list(self, key: Key, keys: dict[Key, None]) -> None:
        if self.program and len(keys) < limits.MAX_LISTED:
            keys[key] = None


@contextlib.contextmanager
def unlisted() -> Iterator[None]:
    """Keeps compiles that the next run will not need out of the working set."""
    token = _is_listing.set(False)
    try:
        yield
    finally:
        _is_listing.reset(token)


class UsageReporter:
    """A report that fails is kept and sent again. What is unsent at the end is said to be lost."""

    def __init__(
        self,
        settings: Settings,
        link: "Callable[[], Link]",
        faults: Faults,
        working_set: WorkingSet,
        cache: LocalCache,
    ) -> None:
        self._settings, self._link, self._faults = settings, link, faults
        self._working_set, self._cache = working_set, cache
        self._reported_size = 0  # of the working set
        self._keys_seen: set[Key | None] = set()
        self.is_optional = False  # if so, the last report gets only a moment
        self.reset()

    def reset(self) -> None:
        """Starts with nothing to report, as a forked child must."""
        self._unsent: deque[_Counted] = deque(maxlen=_MAX_UNSENT)
        self._failures: list[Json] = []
        self._dropped = 0
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._has_sender = False

    def count(self, served: Served, work: Work) -> None:
        has_failed_on_a_worker.set(False)
        counted = _Counted(served.outcome, served.reason, served.cached.key or None)
        if not (counted.key and counted.key in self._keys_seen):
            self._keys_seen.add(counted.key)
            seconds = served.cached.seconds_unhindered or work.seconds
            compile_seconds.set(compile_seconds.get() + seconds)
        self._working_set.add(counted.key, served.outcome)
        if served.outcome == "fallback":
            labels = work.labels(served.cached.final.assembly)
            self._queue(counted._replace(labels=tuple(labels.items()), seconds=work.seconds))
        elif served.outcome == "local_hit" or served.reason or self._has_grown:
            self._queue(counted)

    def count_second_key(self, outcome: Outcome, key: Key) -> None:
        """Notes the last stage's key of a compile that has been counted under its first key."""
        if outcome != "fallback":
            self._working_set.add(key, "hit")
        if outcome == "local_hit":
            self._queue(_Counted("also_used", key=key))

    def count_also_used(self, key: Key) -> None:
        """Notes a use that is no compile's outcome, and that the server has not counted."""
        self._working_set.add(key, "hit")
        self._queue(_Counted("also_used", key=key))

    def count_use(self, kind: _Use, key: Key) -> None:
        self._queue(_Counted(kind, key=key))

    def count_failure(
        self, work: Work, assembly: Assembly | None, said: str, reason: str | None
    ) -> None:
        compile_seconds.set(compile_seconds.get() + work.seconds)
        if has_failed_on_a_worker.get():
            has_failed_on_a_worker.set(False)
        elif len(self._failures) < limits.MAX_REPORTED_FAILURES:
            said = said[: limits.MAX_FAILURE_CHARACTERS].encode(errors="replace").decode()
            self._failures.append(work.labels(assembly) | {"log": said, "reason": reason or ""})
            self._queue(_Counted("failure"))

    def close(self) -> None:
        """Sends the last report, and warns if counts that matter are lost."""
        self._closed.set()
        if not (self._unsent or self._dropped or self._sending.locked()):
            return
        link, has_label = self._link(), bool(self._settings.job_label)
        # A program that runs from bundles may well have no server, and has nothing to lose.
        is_from_bundles = not link.was_asked and self._cache.has_bundles
        is_optional, outage = (self.is_optional or is_from_bundles) and not has_label, link.outage
        seconds = _CLOSING_SECONDS_OF_A_JOB if has_label else _CLOSING_SECONDS
        fault = self._send(_OPTIONAL_SECONDS if is_optional else seconds, outage)
        if fault and not (outage or is_optional):
            fault = self._send(seconds, None)
        if fault:
            from cukiln._run_log import note_no_reply

            note_no_reply()
        elif self._dropped:
            fault = Fault(Reason.SERVER_AWAY, f"more than {_MAX_UNSENT:,} compiles were waiting")
        has_lost_counts = any(
            why or kind not in (*_SEEN_BY_SERVER, "failure") for kind, why, *_ in [*self._unsent]
        )
        matters = has_label or not (outage or is_optional)
        if fault and matters and (has_lost_counts or self._dropped):
            self._faults.warn(fault, "usage was not reported, so `cukiln export` may miss kernels")

    @property
    def _has_grown(self) -> bool:
        return len(self._working_set) > self._reported_size

    def _queue(self, counted: _Counted) -> None:
        if self._settings.url:
            self._dropped += len(self._unsent) == _MAX_UNSENT
            self._unsent.append(counted)
            if not self._has_sender:
                self._has_sender = True
                start_thread(self._keep_sending)

    def _keep_sending(self) -> None:
        is_child = is_multiprocessing_child()
        while not self._closed.wait(_BATCH_SECONDS_OF_A_CHILD if is_child else _BATCH_SECONDS):
            with log.swallowing("reporting usage"):
                self._send(limits.SILENCE_SECONDS, self._link().outage)
            if not self._unsent:
                # A thread that stayed would make Python warn at each fork.
                self._has_sender = False
                if not self._unsent:
                    return

    def _send(self, seconds: float, outage: Fault | None) -> Fault | None:
        no_reply = Fault(Reason.SERVER_SLOW, "a report has had no reply")
        if not self._sending.acquire(timeout=seconds):
            return no_reply
        try:
            batch = [self._unsent.popleft() for _ in range(len(self._unsent))]
            if not batch:
                return None
            size, failures = len(self._working_set), [*self._failures]
            report = _report_of(batch) | {"failures": failures}
            report |= {"working_set": self._working_set.to_json()} if self._has_grown else {}
            task = self._link().task(lambda api: api.call("/v1/reports", report, seconds))
            # By our own clock too, since a socket's limit does not cover a trickle.
            said = outage or (task.result() if task.start().wait(2 * seconds) else no_reply)
            if isinstance(said, Fault):
                self._unsent.extend(batch)
                return said
            self._reported_size = size
            del self._failures[: len(failures)]
            return None
        finally:
            self._sending.release()


def _report_of(batch: list[_Counted]) -> Json:
    def keys_of(wanted: _Kind) -> Counter[Key | None]:
        return Counter(each.key for each in batch if each.kind == wanted)

    return {
        "outcomes": Counter(each.kind for each in batch if each.kind in _UNSEEN_BY_SERVER),
        "reasons": Counter(each.reason for each in batch if each.reason),
        "fallbacks": _fallbacks_among(batch),
        "uses": keys_of("local_hit"),
        "prefetched": keys_of("prefetched"),
        "also_used": keys_of("also_used"),
        "tuning": keys_of("tuning"),
    }


def _fallbacks_among(batch: list[_Counted]) -> list[Json]:
    alike: dict[object, Json] = {}
    for _, reason, _, labels, seconds in batch:
        if labels and reason:
            row = alike.setdefault(
                (labels, reason), dict(labels, reason=reason, count=0, seconds=0)
            )
            row["count"] += 1
            row["seconds"] += seconds
    return [*alike.values()][: limits.MAX_REPORTED_FALLBACKS]


def name_of_main() -> str:
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", None)
    return str(module or os.path.basename(getattr(main, "__file__", None) or ""))
