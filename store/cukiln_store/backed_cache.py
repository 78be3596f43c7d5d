"""Redis in front of a durable store. Either can serve alone, and neither waits for the other."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from cachetools import TTLCache

from cukiln_core.requests import Key
from cukiln_store.store import Store, StoreError
from cukiln_store.write_queue import WriteQueue

# One miss reads its key several times in a row, and a remote store takes a round trip for each.
_ABSENT_SECONDS, _MAX_ABSENT = 2, 10_000


class BackedCache:
    def __init__(self, hot: Store, durable: Store) -> None:
        self._hot, self._durable = hot, durable
        self.refills, self.writes = WriteQueue(hot, False), WriteQueue(durable, True)
        self._absent: TTLCache[Key, bool] = TTLCache(_MAX_ABSENT, _ABSENT_SECONDS)
        self._generation = 0  # what was read before a purge must not be copied after it

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        generation, found = self._generation, dict[Key, bytes | None]()
        with contextlib.suppress(StoreError):
            found = dict(zip(keys, await self._hot.get_many(keys), strict=True))
        found = {key: found.get(key) or self.writes.waiting.get(key) for key in keys}
        if missing := [key for key in found if not found[key] and key not in self._absent]:
            with contextlib.suppress(StoreError):
                for key, entry in zip(missing, await self._durable.get_many(missing), strict=True):
                    found[key] = entry
                    if not entry:
                        self._absent[key] = True
                    elif generation == self._generation:
                        self.refills.add(key, entry)
        return [found[key] for key in keys]

    def keep(self, key: Key, entry: bytes) -> None:
        """Queues the durable write of an entry that the hot tier has been given already."""
        self._absent.pop(key, None)
        self.writes.add(key, entry)

    async def keep_from_hot(self, keys: Sequence[Key]) -> None:
        generation = self._generation
        for key, entry in zip(keys, await self._hot.get_many(keys), strict=True):
            if entry and generation == self._generation:
                self.keep(key, entry)

    async def put(self, key: Key, entry: bytes) -> None:
        await self._hot.put(key, entry)
        self.writes.discard([key])
        self.keep(key, entry)

    async def delete(self, keys: Sequence[Key]) -> None:
        for tier in (self._durable, self._hot):  # in this order, or a read could refill
            self._generation += 1
            self.writes.discard(keys)
            self.refills.discard(keys)
            await tier.delete(keys)

    async def undo_copies(self, keys: Sequence[Key]) -> None:
        self._generation += 1
        await self.writes.undo(keys)
        await self.refills.undo(keys)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        tiers = await self._hot.touch(keys), await self._durable.touch(keys)
        return [any(held) for held in zip(*tiers, strict=True)]

    async def scan(self) -> AsyncIterator[Key]:
        for tier in (self._hot, self._durable):
            async for key in tier.scan():
                yield key
