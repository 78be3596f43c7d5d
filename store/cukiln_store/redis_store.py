"""Entries in Redis, which evicts the least recently used."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence

import redis.exceptions
from redis.asyncio import Redis

from cukiln_core.jobs import entry_name
from cukiln_core.keys import Key
from cukiln_store.store import StoreError, StoreTimeout

_BATCH_SIZE = 1000


class RedisStore:
    def __init__(self, connection: Redis) -> None:
        self._redis = connection

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        found = []
        with _as_store_error():
            for names in _batches(keys):
                found += await self._redis.mget(names)
        return [entry if isinstance(entry, bytes) else None for entry in found]

    async def put(self, key: Key, entry: bytes) -> None:
        with _as_store_error():
            await self._redis.set(entry_name(key), entry)

    async def delete(self, keys: Sequence[Key]) -> None:
        with _as_store_error():
            for names in _batches(keys):
                await self._redis.unlink(*names)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        found: list[bool] = []
        with _as_store_error():
            for names in _batches(keys):
                async with self._redis.pipeline(transaction=False) as pipeline:
                    for name in names:
                        pipeline.touch(name)
                    found += map(bool, await pipeline.execute())
        return found

    async def scan(self) -> AsyncIterator[Key]:
        with _as_store_error():
            async for name in self._redis.scan_iter(entry_name(Key("*")), _BATCH_SIZE):
                yield Key(name.decode().rpartition(":")[2])


def _batches(keys: Sequence[Key]) -> Iterator[list[str]]:
    for start in range(0, len(keys), _BATCH_SIZE):
        yield [entry_name(key) for key in keys[start : start + _BATCH_SIZE]]


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except redis.exceptions.TimeoutError as error:
        raise StoreTimeout("the cache's Redis does not answer") from error
    except redis.exceptions.RedisError as error:
        raise StoreError(f"the cache's Redis failed: {error}") from error
