"""Finds and keeps tuning records: in bundles, in the local cache and on the server."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, NamedTuple

from cukiln import _log
from cukiln._compile.pipeline import obstacle_to_sharing
from cukiln._compile.selection import Selection, Selector
from cukiln._compile.toolchains import TOOLCHAIN_TTL_SECONDS
from cukiln._lookups import Fault
from cukiln_core.errors import CacheError
from cukiln_core.limits import MAX_LISTED
from cukiln_core.reasons import Reason
from cukiln_core.requests import Key
from cukiln_core.tuning import LocalRecord, NotShared, SweepReason, TuningRecord
from cukiln_core.values import Json, canonical_json

if TYPE_CHECKING:
    from cukiln._compile.session import Session

# Records of version 1 may hold the timings of a stub or a debugging build, so none is looked up.
_KEY_VERSION = 2
# NVIDIA's sanitizer and profilers set these in the program that they run.
_TOOL_VARIABLES = r"CUDA_INJECTION64_PATH|NV_\w+_INJECTION_\w+|NV_COMPUTE_PROFILER_\w+"

# None means that the server has no such record.
_Answer = TuningRecord | Fault | None
_NO_ANSWER = Fault(Reason.REFUSED, "the server has refused such a request before")


class TuningLookup(NamedTuple):
    key: Key
    compiler: str
    record: TuningRecord | None


class TuningRecords:
    def __init__(self, session: "Session", refreshes: bool, started_at: float) -> None:
        self._session = session
        self._cache = session.cache
        self._refreshes = refreshes
        self._started_at = started_at
        self._may_ask = self._may_offer = True

    def look_up(self, selector: Selector, sweep: Json) -> TuningLookup | SweepReason:
        """`sweep` holds all but the toolchain. Gives a reason if the key cannot name that."""
        pipeline, described = self._session.pipeline, canonical_json(sweep)

        def key_with(selection: Selection) -> Key:
            head = canonical_json(["tuning", _KEY_VERSION, selector.frontend, selection.identity])
            return Key(hashlib.sha256(head + described).hexdigest())

        for selection in () if self._refreshes else pipeline.select_in_bundles(selector):
            if obstacle_to_sharing(selection):
                return SweepReason.UNKNOWN_CODE
            if record := _first_valid(self._cache.tuning_in_bundles(key := key_with(selection))):
                return TuningLookup(key, selection.identity, record)
        try:
            key = key_with(selection := pipeline.select(selector))
        except CacheError as error:  # a bundle may have the sweep's kernels all the same
            _log.swallow(error, "looking for a tuning record")
            return SweepReason.CACHE_FAULT
        if obstacle_to_sharing(selection):
            return SweepReason.UNKNOWN_CODE
        return TuningLookup(key, selection.identity, None if self._refreshes else self._find(key))

    def add(self, lookup: TuningLookup, ours: TuningRecord) -> TuningRecord:
        """Stores a sweep's record, and gives the one to use, which another rank may have made."""
        standing = self._store(lookup.key, ours, replaces=bool(lookup.record))
        used = standing if ours.can_adopt(standing) else ours
        self.count_use(lookup.key, used)
        return used

    def count_use(self, key: Key, record: TuningRecord) -> None:
        self._session.working_set.add_tuning(key)
        self._session.usage.count_use("tuning", key)
        if recorder := self._session.pipeline.recorder:
            recorder.add_tuning(key, record.to_json())

    def _store(self, key: Key, record: TuningRecord, replaces: bool) -> TuningRecord:
        """Gives the one that stands. With `replaces`, one from before this run gives way."""
        replaces |= self._refreshes
        age = max(0, time.time() - self._started_at) if replaces else None
        if isinstance(standing := self._offer(key, record, age), TuningRecord):
            return self._keep(key, standing, is_shared=True)
        with self._cache.lock(key):
            local = self._local(key)
            is_replaced = local and replaces and local.written_at < self._started_at
            if local and not (is_replaced or _is_unconfirmed(local)):
                return local.record
            return self._keep(key, record, is_shared=False)

    def _find(self, key: Key) -> TuningRecord | None:
        local = self._local(key)
        if local and local.is_shared and not _is_unconfirmed(local):
            return local.record
        said: _Answer = _first_valid([self._session.prefetch.take_tuning(key)])
        if not said and local and not local.is_shared:
            # It was measured while the server was away, and gives way if the server has one.
            said = self._offer(key, local.record, None)
        if not isinstance(said, TuningRecord):
            said = self._ask(key)
        if isinstance(said, TuningRecord):
            return self._keep(key, said, is_shared=True)
        # The next machine will measure what the server has dropped, so this one must do so too.
        is_dropped = said is None and local and local.is_shared
        return local.record if local and not is_dropped else None

    def _local(self, key: Key) -> LocalRecord | None:
        return LocalRecord.from_bytes(self._cache.tuning(key), key)

    def _keep(self, key: Key, record: TuningRecord, is_shared: bool) -> TuningRecord:
        self._cache.store_tuning(key, LocalRecord(record, time.time(), is_shared).to_bytes(key))
        return record

    def _offer(self, key: Key, record: TuningRecord, age: float | None) -> _Answer:
        offered = {"record": record.to_json(), "replaces_older_than": age}
        return self._ask(key, offered) if self._may_offer else _NO_ANSWER

    def _ask(self, key: Key, offered: Json = None) -> _Answer:
        if not self._may_ask:
            return _NO_ANSWER
        self._session.prefetch.start()
        said = self._session.remote.ask(lambda api: api.tuning_record(key, offered))
        if not isinstance(said, Fault):
            return _first_valid([said])
        _log.debug("the tuning record %s: %s", key, said)
        if said.reason is Reason.REFUSED:  # to a token that only reads
            self._may_ask, self._may_offer = bool(offered), False
        elif said.reason is Reason.NO_WORKER:  # as any 503 is taken
            self._may_ask = False
            fault = Fault(Reason.SHARED_CACHE, said.detail)
            self._session.faults.warn(fault, "going on without the server's tuning results")
        return said


def require_shareable(configs: Sized) -> None:
    """Raises NotShared if no sweep of these configs in this process can be shared."""
    if len(configs) > MAX_LISTED:
        raise NotShared(SweepReason.TOO_MANY_CONFIGS)
    tools = [name for name in os.environ if re.fullmatch(_TOOL_VARIABLES, name)]
    if tools or os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"):
        raise NotShared(SweepReason.PROFILED, ", ".join(tools))


def reason_for(error: Exception) -> SweepReason:
    """Logs an error that keeps a sweep from being shared."""
    _log.swallow(error, "sharing a sweep")
    return error.reason if isinstance(error, NotShared) else SweepReason.UNKNOWN_CODE


def _is_unconfirmed(local: LocalRecord) -> bool:
    """Whether the server may have dropped or replaced this copy of its record by now."""
    return local.is_shared and abs(time.time() - local.written_at) > TOOLCHAIN_TTL_SECONDS


def _first_valid(records: Iterable[Json]) -> TuningRecord | None:
    for sent in filter(None, records):
        with _log.swallowing("reading a tuning record"):
            return TuningRecord.from_json(sent)
    return None
