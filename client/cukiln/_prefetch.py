"""Fetches in the background what this program's earlier runs used. Nothing ever waits for it."""

import time
from itertools import chain, islice

from cukiln._local_cache import LocalCache
from cukiln._tasks import start_thread
from cukiln._transport.api import Api
from cukiln._transport.link import Link
from cukiln._usage import WorkingSet
from cukiln_core import log
from cukiln_core.entries import CachedResult
from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import HELD_DIGITS, MAX_HELD_KEYS, MAX_PREFETCH_BYTES, TOOLCHAIN_TTL_SECONDS
from cukiln_core.requests import Key
from cukiln_core.values import Json


class _Batch:
    """What one request has brought so far, and is still unused."""

    def __init__(self) -> None:
        self.results: dict[Key, bytes] = {}
        self.tuning: dict[Key, Json] = {}
        self.used_bytes = 0
        self.has_more = self.is_dropped = False
        self.asked_at = time.monotonic()

    def drop(self) -> None:
        self.is_dropped = True
        self.results.clear()
        self.tuning.clear()


class Prefetch:
    """It stays in memory until it is used, so a wrong guess evicts nothing from the local cache."""

    def __init__(self, link: Link, cache: LocalCache, working_set: WorkingSet) -> None:
        self._link, self._cache, self._working_set = link, cache, working_set
        self._batch: _Batch | None = None

    def start(self) -> None:
        """Call it when the server is needed anyway. It asks again only when a batch runs out."""
        last = self._batch
        is_outgrown = last and last.has_more and last.used_bytes > MAX_PREFETCH_BYTES / 2
        if self._working_set.program and (is_outgrown or not last):
            self.close()
            self._batch = batch = _Batch()
            start_thread(self._link.task(lambda api: self._fetch(api, batch)).run)

    def take(self, key: Key) -> CachedResult | None:
        if not ((batch := self._fresh_batch()) and (encoded := batch.results.pop(key, None))):
            return None
        try:
            cached = CachedResult.from_bytes(encoded, key)
        except DamagedEntry as damage:
            log.swallow(damage, "reading a prefetched entry")
            return None
        log.debug("%s: prefetched", key)
        batch.used_bytes += len(encoded)
        return cached

    def take_tuning(self, key: Key) -> Json:
        return batch.tuning.pop(key, None) if (batch := self._fresh_batch()) else None

    def close(self) -> None:
        if self._batch:
            self._batch.drop()

    def _fresh_batch(self) -> _Batch | None:
        # A purge must reach it as soon as it reaches the local cache.
        if (batch := self._batch) and time.monotonic() - batch.asked_at > TOOLCHAIN_TTL_SECONDS:
            batch.drop()
        return batch if batch and not batch.is_dropped else None

    def _fetch(self, api: Api, batch: _Batch) -> None:
        # Its faults are no outage: if the server is away, a lookup will find that out.
        with log.swallowing("prefetching"):
            keys = chain([*self._working_set.entry_keys], self._cache.keys())
            held = "".join(key[:HELD_DIGITS] for key in islice(keys, MAX_HELD_KEYS))
            for part in api.prefetch(self._working_set.program | {"held": held}):
                if batch.is_dropped:
                    return
                batch.tuning |= part.tuning
                batch.results |= part.results
                batch.has_more = part.has_more
