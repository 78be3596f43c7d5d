"""The farm's cache as servers and workers use it: its stores put together, and how it is read."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from redis.asyncio import Redis

from cukiln_core.entries import Entry, decode_entry, next_key
from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import MAX_BYTES_ON_A_LOOP
from cukiln_core.requests import Key
from cukiln_store.checksums import Checksums
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.known_purges import KnownPurges
from cukiln_store.metrics import Metrics
from cukiln_store.redis_store import RedisStore
from cukiln_store.store import Store, StoreError

_MAX_COLLISIONS = 3


class Stored(NamedTuple):
    entry: Entry
    encoded: bytes


class RedisTier(Metrics):
    """Redis as a store that checks its entries. It also decides which entry was a key's first."""

    def __init__(self, redis: RedisStore) -> None:
        self._redis, self._breaker = redis, CircuitBreaker(redis)
        self.close = self._breaker.close
        loss = "entries can be neither read nor stored in Redis"
        super().__init__(Checksums(self._breaker), loss)

    async def add(self, new: Stored) -> Stored:
        """Stores it unless its key has a whole entry, and gives the one that stands."""
        key = new.entry.key
        with self._around(), self._breaker.guarding():
            for _ in range(_MAX_COLLISIONS):
                if await self._redis.put_if_absent(key, new.encoded):
                    return new
                [held] = await self._redis.get_many([key])
                if held is None:
                    continue
                with contextlib.suppress(DamagedEntry):
                    return await decoded(held, key)
                if await self._redis.replace(key, held, new.encoded):
                    return new
            raise StoreError("the key's value in the cache's Redis cannot be read or replaced")


def open_shared_cache(
    redis: Redis, purges: KnownPurges | None = None
) -> contextlib.AbstractContextManager[RedisTier]:
    return contextlib.closing(RedisTier(RedisStore(redis, purges)))


async def read_entry(store: Store, key: Key) -> Stored | None:
    """Gives one decoded entry, or None. A fault is a miss."""
    with contextlib.suppress(DamagedEntry, StoreError):
        [encoded] = await store.get_many([key])
        return await decoded(encoded, key) if encoded else None
    return None


def is_slow_to_unpack(encoded: bytes) -> bool:
    """Says whether to decode an entry away from the event loop.

    A small entry may unpack to a large one.
    """
    return len(encoded) > MAX_BYTES_ON_A_LOOP // 8


async def decoded(encoded: bytes, key: Key) -> Stored:
    """Decodes an entry, on a thread if that is slow. Raises DamagedEntry."""
    if is_slow_to_unpack(encoded):
        return Stored(await asyncio.to_thread(decode_entry, encoded, key), encoded)
    return Stored(decode_entry(encoded, key), encoded)


async def read_result(store: Store, key: Key) -> bytes | None:
    return (await read_results(store, [key])).get(key)


async def read_results(store: Store, keys: Sequence[Key]) -> dict[Key, bytes]:
    """Gives all the entries that answer each request, ready to send. A fault is a miss."""
    found: dict[Key, dict[Key, bytes]] = {key: {} for key in keys}
    wanted, whole = {key: key for key in keys}, set()
    with contextlib.suppress(StoreError):
        while wanted:
            asked, wanted = wanted, {}
            for key, entry in zip(asked, await store.get_many([*asked.values()]), strict=True):
                if entry is None:
                    continue
                found[key][asked[key]] = entry
                try:
                    following = next_key(key, found[key])
                except DamagedEntry:
                    continue
                if following:
                    wanted[key] = following
                else:
                    whole.add(key)
    return {key: b"".join(entries.values()) for key, entries in found.items() if key in whole}
