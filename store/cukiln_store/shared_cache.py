"""The farm's cache as servers and workers use it: its stores put together, and how it is read."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from redis.asyncio import Redis

from cukiln_core.entries import Entry, decode_entry, next_key
from cukiln_core.errors import DamagedEntry
from cukiln_core.keys import Key
from cukiln_store.checksums import Checksums
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.metrics import Metrics
from cukiln_store.redis_store import RedisStore
from cukiln_store.store import Store, StoreError


class Stored(NamedTuple):
    entry: Entry
    encoded: bytes


@contextlib.contextmanager
def open_shared_cache(redis: Redis) -> Iterator[Metrics]:
    with contextlib.closing(CircuitBreaker(RedisStore(redis))) as breaker:
        yield Metrics(Checksums(breaker))


async def read_entry(store: Store, key: Key) -> Stored | None:
    """A fault is a miss."""
    with contextlib.suppress(DamagedEntry, StoreError):
        [encoded] = await store.get_many([key])
        return Stored(decode_entry(encoded, key), encoded) if encoded else None
    return None


async def read_result(store: Store, key: Key) -> bytes | None:
    """All the entries that answer the request with this key, ready to send. A fault is a miss."""
    found: dict[Key, bytes] = {}
    try:
        while wanted := next_key(key, found):
            [entry] = await store.get_many([wanted])
            if entry is None:
                return None
            found[wanted] = entry
    except (DamagedEntry, StoreError):
        return None
    return b"".join(found.values())
