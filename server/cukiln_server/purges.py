"""Removes entries, and follows the log of purges for this server's memory and its clients."""

import asyncio
import contextlib
import time
from collections import Counter, deque

from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.entries import SourceEntry
from cukiln_core.keys import SourceKey
from cukiln_core.limits import MAX_LISTED
from cukiln_server.entry_store import EntryStore
from cukiln_server.upkeep_record import Purge, UpkeepRecord
from cukiln_server.upkeep_schemas import PurgeBody, Purged, PurgedSince

_REFRESH_SECONDS = 1.0
# Clients are told only once every server has forgotten, or one could fetch the entry back.
_SETTLE_SECONDS = 3 * _REFRESH_SECONDS
_MOST_KERNELS_NAMED = 100


class Purges:
    def __init__(self, record: UpkeepRecord, store: EntryStore) -> None:
        self.record = record
        self._store = store
        self._last_seen = 0
        self._reading = asyncio.Lock()
        self._settling: deque[tuple[float, Purge]] = deque()
        # The newest purges, as many as a reply may name, and the epoch that they follow.
        self._told: deque[Purge] = deque()
        self._epoch_before = ""

    @property
    def epoch(self) -> str:
        """Changes with each purge. Empty before the first."""
        return self._told[-1].epoch if self._told else self._epoch_before

    def since(self, epoch: str) -> PurgedSince:
        epochs = [self._epoch_before, *(purge.epoch for purge in self._told)]
        if epoch not in epochs and self._epoch_before:
            return PurgedSince(epoch=self.epoch, keys=None)
        later = list(self._told)[epochs.index(epoch) if epoch in epochs else 0 :]
        return PurgedSince(epoch=self.epoch, keys=[key for each in later for key in each.keys])

    async def purge(self, wanted: PurgeBody) -> Purged:
        """May raise StoreError or SQLAlchemyError, and is then safe to repeat."""
        matching = await asyncio.to_thread(self.record.matching, wanted)
        keys = {key for built in matching for key in (built.key, built.bytecode_key)}
        if wanted.key and wanted.conditions == {"key"}:  # an entry may outlive its record
            keys.add(wanted.key)
            stored = await self._store.entry(SourceKey(wanted.key))
            if stored and isinstance(stored.entry, SourceEntry):
                keys.add(stored.entry.bytecode_key)
        held = sum(await self._store.holds(list(keys)))
        if keys and not wanted.dry_run:
            # Redis first: a server that forgot before then would read the entry again.
            await self._store.remove(list(keys))
            await asyncio.to_thread(self.record.add_purge, keys)
            await self.refresh()
        kernels = Counter(built.kernel for built in matching).most_common(_MOST_KERNELS_NAMED)
        return Purged(keys=len(keys), stored=held, kernels=dict(kernels))

    async def refresh(self, settle_seconds: float = _SETTLE_SECONDS) -> None:
        async with self._reading:
            with contextlib.suppress(SQLAlchemyError):  # nothing can be purged while SQL is down
                if new := await asyncio.to_thread(self.record.purges_after, self._last_seen):
                    self._store.forget()
                    self._last_seen = new[-1].number
                    self._settling += ((time.monotonic() + settle_seconds, each) for each in new)
        while self._settling and self._settling[0][0] <= time.monotonic():
            self._told.append(self._settling.popleft()[1])
        named = sum(len(purge.keys) for purge in self._told)
        while named > MAX_LISTED:
            oldest = self._told.popleft()
            named, self._epoch_before = named - len(oldest.keys), oldest.epoch

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.refresh()
