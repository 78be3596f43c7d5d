"""The server's read side of the cache: its own memory, then Redis. Only workers write to Redis."""

import logging
from typing import NamedTuple

from cachetools import LRUCache
from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.entries import Entry, SourceEntry, decode_entry
from cukiln_core.errors import DamagedEntry
from cukiln_core.jobs import entry_name
from cukiln_core.keys import Key

logger = logging.getLogger("cukiln.server")


class Stored(NamedTuple):
    entry: Entry
    encoded: bytes


class EntryStore:
    """Checks all that it reads. A damaged entry and an absent Redis are both a miss."""

    def __init__(self, redis: Redis, memory_bytes: int) -> None:
        self._redis = redis
        self._answers: LRUCache[Key, bytes] = LRUCache(memory_bytes, getsizeof=len)

    async def answer(self, key: Key) -> bytes | None:
        """All the entries that answer the request with this key, ready to send."""
        if answer := self._answers.get(key):
            return answer
        if not (first := await self.entry(key)):
            return None
        answer = first.encoded
        if isinstance(first.entry, SourceEntry):
            if not (second := await self.entry(first.entry.bytecode_key)):
                return None
            answer += second.encoded
        if len(answer) <= self._answers.maxsize:
            self._answers[key] = answer
        return answer

    async def entry(self, key: Key) -> Stored | None:
        try:
            if isinstance(encoded := await self._redis.get(entry_name(key)), bytes):
                return Stored(decode_entry(encoded, key), encoded)
        except (DamagedEntry, RedisError) as error:
            logger.warning("cannot read entry %s: %s", key, error)
        return None
