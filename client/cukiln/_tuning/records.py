"""Finds and keeps tuning records: in bundles, in the local cache and on the server."""

import hashlib
import time
from collections.abc import Iterable
from typing import NamedTuple

from cukiln._session import Session
from cukiln._toolchains import require_shareable
from cukiln_compilers.framework import Selection, Selector
from cukiln_core import log
from cukiln_core.errors import CacheError, CannotCache, Fault, Reason
from cukiln_core.limits import TOOLCHAIN_TTL_SECONDS
from cukiln_core.requests import Key
from cukiln_core.tuning import LocalRecord, SweepReason, TuningRecord
from cukiln_core.values import Json, canonical_json

# Records of version 1 may hold the timings of a stub or a debugging build, so none is looked up.
_KEY_VERSION = 2

# None means that the server has no such record.
_Answer = TuningRecord | Fault | None
_ASKING, _OFFERING = "asking for tuning records", "offering tuning records"
_NO_ANSWER = Fault(Reason.REFUSED, "the server has refused such a request before")


class TuningLookup(NamedTuple):
    key: Key
    compiler: str
    record: TuningRecord | None


class TuningRecords:
    def __init__(self, session: Session) -> None:
        self._session, self._cache = session, session.cache
        self._refreshes = session.settings.tuning == "refresh"
        self._started_at = session.settings.started_at

    def look_up(self, selector: Selector, sweep: Json) -> TuningLookup:
        """`sweep` holds all but the compiler. Raises CannotCache if the key cannot name that."""
        toolchains, described = self._session.toolchains, canonical_json(sweep)

        def key_with(selection: Selection) -> Key:
            require_shareable(selection)
            head = canonical_json(["tuning", _KEY_VERSION, selector.frontend, selection.identity])
            return Key(hashlib.sha256(head + described).hexdigest())

        for selection in () if self._refreshes else toolchains.select_in_bundles(selector):
            if record := _first_valid(self._cache.tuning_in_bundles(key := key_with(selection))):
                return TuningLookup(key, selection.identity, record)
        try:
            key = key_with(selection := toolchains.select(selector))
        except CacheError as error:  # a bundle may have the sweep's kernels all the same
            raise CannotCache(SweepReason.CACHE_FAULT, str(error)) from error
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
        if recorder := self._session.recorder:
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
        return self._ask(key, {"record": record.to_json(), "replaces_older_than": age})

    def _ask(self, key: Key, offered: Json = None) -> _Answer:
        if self._session.refused & {_ASKING, _OFFERING if offered else _ASKING}:
            return _NO_ANSWER
        self._session.prefetch.start()
        said = self._session.link.ask(lambda api: api.tuning_record(key, offered))
        if not isinstance(said, Fault):
            return _first_valid([said])
        log.debug("the tuning record %s: %s", key, said)
        if said.reason is Reason.REFUSED:  # to a token that only reads
            self._session.refused.add(_OFFERING if offered else _ASKING)
        elif said.reason is Reason.NO_WORKER:  # as any 503 is taken
            self._session.refused.add(_ASKING)
            fault = Fault(Reason.SHARED_CACHE, said.detail)
            self._session.faults.warn(fault, "going on without the server's tuning results")
        return said


def _is_unconfirmed(local: LocalRecord) -> bool:
    """Whether the server may have dropped or replaced this copy of its record by now."""
    return local.is_shared and abs(time.time() - local.written_at) > TOOLCHAIN_TTL_SECONDS


def _first_valid(records: Iterable[Json]) -> TuningRecord | None:
    for sent in filter(None, records):
        with log.swallowing("reading a tuning record"):
            return TuningRecord.from_json(sent)
    return None
