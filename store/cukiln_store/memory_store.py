"""Entries in this process's memory, of which the least recently used go first."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from cachetools import LRUCache

from cukiln_core.requests import Key

_OVERHEAD_BYTES = 500  # an entry's key and bookkeeping


class MemoryStore:
    def __init__(self, max_bytes: int) -> None:
        self._entries = LRUCache[Key, bytes](max_bytes, lambda each: len(each) + _OVERHEAD_BYTES)

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        return [self._entries.get(key) for key in keys]

    async def put(self, key: Key, entry: bytes) -> None:
        self._entries.pop(key, None)
        with contextlib.suppress(ValueError):  # it is larger than the whole store
            self._entries[key] = entry

    async def delete(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._entries.pop(key, None)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        return [entry is not None for entry in await self.get_many(keys)]

    async def scan(self) -> AsyncIterator[Key]:
        for key in list(self._entries):
            yield key
