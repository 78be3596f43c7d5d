"""Finds and keeps tuning records: in bundles, in the local cache and on the server."""

import hashlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from cukiln import _log
from cukiln._compile.selection import Selection, Selector
from cukiln._lookups import Fault
from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.tuning import LocalRecord, TuningRecord
from cukiln_core.values import Json, canonical_json

if TYPE_CHECKING:
    from cukiln._compile.session import Session

_KEY_VERSION = 1


class Sought(NamedTuple):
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

    def look_up(self, selector: Selector, sweep: Json) -> Sought:
        """`sweep` holds all but the toolchain. Raises CacheError if there is no compiler."""
        pipeline, described = self._session.pipeline, canonical_json(sweep)

        def key_with(selection: Selection) -> Key:
            head = canonical_json(["tuning", _KEY_VERSION, selector.frontend, selection.identity])
            return Key(hashlib.sha256(head + described).hexdigest())

        for selection in () if self._refreshes else pipeline.select_in_bundles(selector):
            if record := _first_valid(self._cache.tuning_in_bundles(key := key_with(selection))):
                return Sought(key, selection.identity, record)
        key = key_with(selection := pipeline.select(selector))
        return Sought(key, selection.identity, None if self._refreshes else self._find(key))

    def add(self, key: Key, record: TuningRecord, replaces: bool) -> TuningRecord:
        """Gives the one that stands. With `replaces`, one from before this run gives way."""
        replaces |= self._refreshes
        age = max(0, time.time() - self._started_at) if replaces else None
        if standing := self._offer(key, record, age):
            return self._keep(key, standing, is_shared=True)
        with self._cache.lock(key):
            local = self._local(key)
            if local and not (replaces and local.written_at < self._started_at):
                return local.record
            return self._keep(key, record, is_shared=False)

    def count_use(self, key: Key, record: TuningRecord) -> None:
        self._session.working_set.add_tuning(key)
        self._session.usage.count_use("tuning", key)
        if recorder := self._session.pipeline.recorder:
            recorder.add_tuning(key, record.to_json())

    def _find(self, key: Key) -> TuningRecord | None:
        if (local := self._local(key)) and local.is_shared:
            return local.record
        # One that was measured while the server was away gives way to the server's.
        shared = _first_valid([self._session.prefetch.take_tuning(key)])
        if shared := shared or (local and self._offer(key, local.record, None)) or self._ask(key):
            return self._keep(key, shared, is_shared=True)
        return local and local.record

    def _local(self, key: Key) -> LocalRecord | None:
        return LocalRecord.from_bytes(self._cache.tuning(key), key)

    def _keep(self, key: Key, record: TuningRecord, is_shared: bool) -> TuningRecord:
        self._cache.store_tuning(key, LocalRecord(record, time.time(), is_shared).to_bytes(key))
        return record

    def _offer(self, key: Key, record: TuningRecord, age: float | None) -> TuningRecord | None:
        offered = {"record": record.to_json(), "replaces_older_than": age}
        return self._ask(key, offered) if self._may_offer else None

    def _ask(self, key: Key, offered: Json = None) -> TuningRecord | None:
        if not self._may_ask:
            return None
        self._session.prefetch.start()
        said = self._session.remote.ask(lambda api: api.tuning_record(key, offered))
        if not isinstance(said, Fault):
            return _first_valid([said])
        _log.debug("the tuning record %s: %s", key, said)
        if said.reason is Reason.REFUSED:  # to a token that only reads, or by release 1
            self._may_ask, self._may_offer = bool(offered), False
        elif said.reason is Reason.NO_WORKER:  # as any 503 is taken
            self._may_ask = False
            fault = Fault(Reason.SHARED_CACHE, said.detail)
            self._session.faults.warn(fault, "going on without the server's tuning results")
        return None


def _first_valid(records: Iterable[Json]) -> TuningRecord | None:
    for sent in filter(None, records):
        with _log.swallowing("reading a tuning record"):
            return TuningRecord.from_json(sent)
    return None
