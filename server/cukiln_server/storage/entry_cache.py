"""All of this server's tiers as one store, and the work that keeps them in step."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import islice

from cachetools import TTLCache
from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.entries import origin_of
from cukiln_core.requests import Key
from cukiln_server.background import Outage
from cukiln_server.db import stored_entries as index
from cukiln_server.db.database import Database
from cukiln_server.db.requests import last_stages
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.storage.indexed_store import IndexedStore, in_batches
from cukiln_store.backed_cache import BackedCache
from cukiln_store.memory_store import MemoryStore
from cukiln_store.shared_cache import RedisTier, Stored, read_entry
from cukiln_store.store import Store, StoreError, Wrapper
from cukiln_store.tiers import Tiers

logger = logging.getLogger("cukiln.server")

_STEP_SECONDS = 1.0
_RECONCILE_SECONDS = 3600
_DRAIN_SECONDS = 5
_MAX_USED = 100_000
_READ_AT_ONCE = 16
_CHECK_AGAIN_SECONDS = 3600
# A full Redis answers reads, so only a failed write shows that the next upload would fail too.
_NO_UPLOADS_SECONDS = 5


class EntryCache(Wrapper):
    def __init__(
        self, memory_bytes: int, redis: RedisTier, durable: IndexedStore | None, database: Database
    ) -> None:
        self.redis, self.durable, self._database = redis, durable, database
        self._backed = BackedCache(redis, durable) if durable else None
        self.shared: Store = self._backed or redis  # all but this process's memory
        self.memory = MemoryStore(memory_bytes)
        self._tiers = Tiers(self.memory, self.shared)
        super().__init__(self._tiers)
        # A hit from memory or a local cache reaches no other tier, which would take it for cold.
        self._used: set[Key] = set()
        self._reported: set[Key] = set()
        self._unchecked: set[Key] = set()  # in use, and perhaps damaged in the durable store
        self._checked: TTLCache[Key, bool] = TTLCache(_MAX_USED, _CHECK_AGAIN_SECONDS)
        self._upload_failed_at = -math.inf

    @property
    def can_store(self) -> bool:
        return not self.redis.failures or bool(self.durable and not self.durable.is_failing)

    @property
    def takes_uploads(self) -> bool:
        """Redis decides which entry is the first, so the durable store alone will not do."""
        has_just_failed = time.monotonic() - self._upload_failed_at < _NO_UPLOADS_SECONDS
        return not (self.redis.failures or has_just_failed)

    @property
    def unwritten(self) -> Mapping[Key, bytes]:
        """Gives the entries that are on their way to the durable store."""
        return self._backed.writes.waiting if self._backed else {}

    @property
    def shared_tiers(self) -> dict[str, Store]:
        """Gives Redis and any durable store, by the name that the manual gives each."""
        return {
            "Redis": self.redis,
            **({"the durable store": self.durable} if self.durable else {}),
        }

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        found = await self._tiers.get_many(keys)
        if len(self._used) < _MAX_USED:
            self._used.update(key for key, entry in zip(keys, found, strict=True) if entry)
        return found

    def count_uses(self, keys: Iterable[str]) -> None:
        """Notes the use of requests that clients have answered themselves."""
        self._reported.update(islice(map(Key, keys), _MAX_USED - len(self._reported)))

    async def add(self, new: Stored) -> Stored | None:
        """Stores an upload unless some tier has its key, and gives the entry that stands.

        Gives None if that one cannot be read for now. May raise StoreError.
        """
        key = new.entry.key
        if standing := await read_entry(self._tiers, key):
            return standing
        try:
            if self.durable and await self.durable.lists_but_cannot_read(key):
                return None
            standing = await self.redis.add(new)
        except StoreError:
            self._upload_failed_at = time.monotonic()
            raise
        if standing is new:
            self.keep(key, new.encoded)
        return standing

    def keep(self, key: Key, entry: bytes) -> None:
        """Has the durable store keep an entry that has just been put in Redis."""
        if self._backed:
            self._backed.keep(key, entry)

    async def evict(self, keys: Sequence[Key]) -> None:
        """Drops this server's copies of what some server has purged."""
        if self._backed:
            await self._backed.undo_copies(keys)
        await self.evict_from_memory(keys)

    async def evict_from_memory(self, keys: Sequence[Key]) -> None:
        await self._tiers.evict(keys)

    async def holds(self, keys: Sequence[Key]) -> list[bool]:
        """Says which keys are stored.

        Unlike `touch`, it does not mark the durable store's as used.
        """
        others = await self.durable.query(index.unlisted, keys) if self.durable else keys
        in_redis = dict(zip(others, await self.redis.touch(others), strict=True))
        return [in_redis.get(key, True) for key in keys]

    async def unrecorded(self, toolchain: str, older_than: float | None) -> set[Key]:
        """Gives the toolchain's entries whose request is not in SQL.

        Redis does not know their age.
        """
        keys: set[Key] = set()
        if self.durable:
            before = time.time() - (older_than or 0)
            listed = await self.durable.query(index.of_toolchain, toolchain, before)
            keys.update(await self._without_a_request(listed))
        if older_than is None:
            async for batch in in_batches(self.redis.scan()):
                for key in await self._without_a_request(batch):
                    [entry] = await self.redis.get_many([key])
                    keys.update(
                        [key] if entry and origin_of(entry).compiler.startswith(toolchain) else []
                    )
        return keys

    def background_work(self) -> list[Callable[[], Awaitable[None]]]:
        if not self._backed:
            return [self._keep_passing_on_uses]
        queues = self._backed.writes.keep_writing, self._backed.refills.keep_writing
        upkeep = self._keep_trimming, self._keep_copying_to_durable, self._keep_repairing
        return [self._keep_passing_on_uses, *upkeep, *queues]

    async def drain(self) -> None:
        if self._backed:
            await self._backed.writes.drain(_DRAIN_SECONDS)

    async def _without_a_request(self, keys: list[Key]) -> list[Key]:
        recorded = await in_sql_thread(self._database.run, last_stages, keys)
        return [key for key in keys if key not in recorded]

    async def _keep_passing_on_uses(self) -> None:
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            used, reported, self._used, self._reported = self._used, self._reported, set(), set()
            with contextlib.suppress(SQLAlchemyError):
                if reported:
                    lasts = await in_sql_thread(self._database.run, last_stages, [*reported])
                    used.update(reported, lasts.values())
            if keys := [*used]:
                with contextlib.suppress(StoreError):
                    await self.redis.touch(keys)
                with contextlib.suppress(StoreError):
                    held = await self.durable.touch(keys) if self.durable else [True] * len(keys)
                    await self._copy_to_durable(
                        [k for k, is_in in zip(keys, held, strict=True) if not is_in]
                    )
                if self.durable and len(self._unchecked) < _MAX_USED:
                    self._unchecked.update(key for key in keys if key not in self._checked)

    async def _keep_repairing(self) -> None:
        """Hits come from Redis, so damage behind it would show only once Redis's copy is gone."""
        assert self.durable
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            keys = [*islice(self._unchecked, _READ_AT_ONCE)]
            self._unchecked.difference_update(keys)
            if keys:
                with contextlib.suppress(StoreError):
                    for key in (damaged := await self.durable.damaged(keys)):
                        logger.warning("the durable store's copy of %s is damaged or gone", key)
                    await self._copy_to_durable(damaged)
                    self._checked.update(dict.fromkeys(keys, True))

    async def _keep_trimming(self) -> None:
        assert self.durable
        outage = Outage("the durable store cannot be kept within its size", StoreError)
        while True:
            with outage:
                await self.durable.trim()
            await asyncio.sleep(_STEP_SECONDS)

    async def _keep_copying_to_durable(self) -> None:
        """Copies what only Redis holds, as when the store is new or has been away for long."""
        assert self.durable and self._backed
        writes, reconciled_at, is_due = self._backed.writes, -math.inf, True
        while True:
            with contextlib.suppress(StoreError):
                if time.monotonic() - reconciled_at > _RECONCILE_SECONDS:
                    is_due |= await self.durable.reconcile()
                    reconciled_at = time.monotonic()
                if (is_due or writes.has_overflowed) and not writes.is_failing:
                    writes.has_overflowed, is_due = False, True
                    async for keys in in_batches(self.redis.scan()):
                        await self._copy_to_durable(await self.durable.query(index.unlisted, keys))
                        await writes.drain(_STEP_SECONDS)
                    is_due = False
            await asyncio.sleep(_STEP_SECONDS)

    async def _copy_to_durable(self, keys: list[Key]) -> None:
        for start in range(0, len(keys), _READ_AT_ONCE):
            assert self._backed
            if self._backed.writes.has_backlog:  # these can wait in Redis, and not in our memory
                self._backed.writes.has_overflowed = True
                return
            await self._backed.keep_from_hot(keys[start : start + _READ_AT_ONCE])
