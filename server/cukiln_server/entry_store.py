"""The server's read side of the cache: its own memory, then Redis. Only workers write to Redis."""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from cukiln_core.entries import Entry, decode_entry, key_that_follows
from cukiln_core.errors import DamagedEntry
from cukiln_core.keys import Key, SourceKey
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.store import StoreError

logger = logging.getLogger("cukiln.server")

# The key and the bookkeeping of one answer in memory.
_OVERHEAD_BYTES = 500

_Found = TypeVar("_Found")


class Stored(NamedTuple):
    entry: Entry
    encoded: bytes


class EntryStore:
    """Checks all that it reads. A damaged entry and an absent Redis are both a miss."""

    def __init__(self, store: CircuitBreaker, memory_bytes: int) -> None:
        self._store = store
        self._answers: LRUCache[Key, bytes] = LRUCache(memory_bytes, getsizeof=_size_in_memory)
        self._times_forgotten = 0

    @property
    def is_failing(self) -> bool:
        return self._store.is_failing

    def remembered(self, key: Key) -> bytes | None:
        return self._answers.get(key)

    async def answer(self, key: Key) -> bytes | None:
        """All the entries that answer the request with this key, ready to send."""
        if answer := self.remembered(key):
            return answer
        times_forgotten = self._times_forgotten
        answer, following = await self._read(key, key_that_follows) or (None, None)
        if answer and following:
            second = await self._read(following, key_that_follows)
            answer = second and answer + second[0]
        if not answer:
            return None
        # What was read before a purge must not be kept after it.
        if (
            _size_in_memory(answer) <= self._answers.maxsize
            and times_forgotten == self._times_forgotten
        ):
            self._answers[key] = answer
        return answer

    async def entry(self, key: Key) -> Stored | None:
        found = await self._read(key, decode_entry)
        return found and Stored(found[1], found[0])

    async def _read(
        self, key: Key, check: Callable[[bytes, Key], _Found]
    ) -> tuple[bytes, _Found] | None:
        try:
            [encoded] = await self._store.get_many([key])
            if encoded is not None:
                return encoded, check(encoded, key)
        except (DamagedEntry, StoreError) as error:
            logger.warning("cannot read entry %s: %s", key, error)
        return None

    def forget(self) -> None:
        """All of the memory, since an answer under any key may hold a purged cubin."""
        self._answers.clear()
        self._times_forgotten += 1

    async def holds(self, keys: list[str]) -> list[bool]:
        """May raise StoreError."""
        return await self._store.touch([SourceKey(key) for key in keys])

    async def remove(self, keys: list[str]) -> None:
        """From Redis. May raise StoreError."""
        await self._store.delete([SourceKey(key) for key in keys])


def _size_in_memory(answer: bytes) -> int:
    return len(answer) + _OVERHEAD_BYTES
