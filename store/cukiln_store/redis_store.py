"""Entries in Redis, which evicts the least recently used."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence

import redis.exceptions
from redis.asyncio import Redis

from cukiln_core.jobs import entry_name
from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.requests import Key
from cukiln_store.known_purges import EPOCH_NAME, KnownPurges
from cukiln_store.store import StoreError, StoreTimeout

_BATCH_SIZE = 1000


class RedisStore:
    def __init__(self, connection: Redis, purges: KnownPurges | None = None) -> None:
        self._redis, self._purges = connection, purges or KnownPurges()
        # redis-py's pool lets newcomers overtake those who wait, so in a crowd some would time out.
        self._free_connections = asyncio.Semaphore(connection.connection_pool.max_connections)

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        found: list[bytes | None] = []
        async with self._turn():
            for start in range(0, len(keys), _BATCH_SIZE):
                found += await self._get_unless_purged(keys[start : start + _BATCH_SIZE])
        return found

    async def _get_unless_purged(self, keys: Sequence[Key]) -> list[bytes | None]:
        # In one command, so that the epoch is that of the very data that the entries come from.
        epoch, *entries = await self._redis.mget([EPOCH_NAME, *map(entry_name, keys)])
        held = {
            k: entry for k, entry in zip(keys, entries, strict=True) if isinstance(entry, bytes)
        }
        epoch = epoch.decode(errors="replace") if isinstance(epoch, bytes) else ""
        if purged := self._purges.purged_after(epoch, [*held]):
            await self._redis.unlink(*map(entry_name, purged))  # or a worker would find them
        return [None if key in purged else held.get(key) for key in keys]

    async def put(self, key: Key, entry: bytes) -> None:
        async with self._turn():
            await self._redis.set(entry_name(key), entry)

    async def put_if_absent(self, key: Key, entry: bytes) -> bool:
        async with self._turn():
            return bool(await self._redis.set(entry_name(key), entry, nx=True))

    async def replace(self, key: Key, old: bytes, entry: bytes) -> bool:
        """Replaces a value if it is still `old`, and says whether it was."""
        async with self._turn(), self._redis.pipeline() as pipeline:
            await pipeline.watch(name := entry_name(key))
            if await pipeline.get(name) != old:
                return False
            pipeline.multi()
            pipeline.set(name, entry)
            with contextlib.suppress(redis.exceptions.WatchError):
                return bool(await pipeline.execute())
        return False

    async def delete(self, keys: Sequence[Key]) -> None:
        async with self._turn():
            for names in _batches(keys):
                await self._redis.unlink(*names)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        found: list[bool] = []
        async with self._turn():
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

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await self._free_connections.acquire()
        except TimeoutError:
            raise StoreError("every connection to the cache's Redis is busy") from None
        try:
            with _as_store_error():
                yield
        finally:
            self._free_connections.release()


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
