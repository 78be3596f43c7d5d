"""The durable store with its index in SQL, which keeps it within its size."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.requests import Key
from cukiln_server.db import stored_entries as index
from cukiln_server.db.database import Database, Found
from cukiln_server.db.threads import in_sql_thread
from cukiln_store.checksums import Checksums
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.folder_store import FolderStore
from cukiln_store.metrics import Metrics
from cukiln_store.object_store import ObjectStore
from cukiln_store.store import NotAllDeleted, StoreError, Wrapper

logger = logging.getLogger("cukiln.server")

_BATCH, _SAMPLED = 256, 8
_RECOUNT_SECONDS = 60  # for what other servers have written
_RECONCILE_SECONDS = 86_400
_TRIMMED_TO = 0.95
_PREFIX_DIGITS = 15  # enough to tell keys apart, and a million take little memory


class IndexedStore(Wrapper):
    def __init__(self, url: str, max_bytes: int, database: Database) -> None:
        self._objects = ObjectStore(url) if "://" in url else FolderStore(url)
        self._breaker = CircuitBreaker(self._objects)
        checked = Checksums(self._breaker)
        # Reads and writes are counted apart, since a full store can still be read.
        self._reads = Metrics(checked, "the durable store cannot be read")
        self._writes = Metrics(checked, "the durable store cannot be written")
        super().__init__(self._reads)
        self.max_bytes, self._database = max_bytes, database
        self.used_bytes = 0
        self._counted_at = -float(_RECOUNT_SECONDS)
        self._url = url
        self._undeletable: set[Key] = set()  # those that the log has named
        self._trim_again_at = 0.0
        self.close, self.check_settings = self._breaker.close, self._objects.check_settings

    @property
    def is_failing(self) -> bool:
        return bool(self._reads.failures or self._writes.failures)

    async def lists_but_cannot_read(self, key: Key) -> bool:
        """Says whether the store cannot be read for now, and its index lists the key."""
        return bool(self._reads.failures) and key in await self.query(index.sizes_of, [key])

    async def put(self, key: Key, entry: bytes) -> None:
        await self._writes.put(key, entry)
        with contextlib.suppress(StoreError):  # its next use finds it unlisted, and puts it again
            await self.query(index.add_entries, {key: entry})
            self.used_bytes += len(entry)

    async def delete(self, keys: Sequence[Key]) -> None:
        if not keys:
            return
        try:
            await self._breaker.delete(keys)
        except NotAllDeleted as failed:
            await self.query(index.remove_entries, [k for k in keys if k not in failed.causes])
            raise
        await self.query(index.remove_entries, keys)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        found = await self.query(index.mark_used, keys)
        return [key in found for key in keys]

    async def damaged(self, keys: Sequence[Key]) -> list[Key]:
        """Gives the keys that the index lists, and of which the store has no whole entry."""
        lacking = [k for k, entry in zip(keys, await self.get_many(keys), strict=True) if not entry]
        return [*await self.query(index.sizes_of, lacking)] if lacking else []

    async def unindexed(self) -> AsyncIterator[list[Key]]:
        """Lists the whole store, and gives the keys that the index lacks or has wrong."""
        async for sizes in self._objects.sizes():
            yield await self._unindexed_among(sizes)

    async def _unindexed_among(self, sizes: dict[Key, int]) -> list[Key]:
        listed = await self.query(index.sizes_of, [*sizes])
        return [key for key, size in sizes.items() if listed.get(key) != size]

    async def query(self, query: Callable[..., Found], *arguments: Any) -> Found:
        try:
            return await in_sql_thread(self._database.run, query, *arguments)
        except SQLAlchemyError as error:
            raise StoreError("the store's index cannot be used, since SQL is failing") from error

    async def trim(self) -> None:
        is_due = time.monotonic() - self._counted_at > _RECOUNT_SECONDS
        if self.used_bytes <= self.max_bytes and not is_due:
            return
        if time.monotonic() < self._trim_again_at or await self._count() <= self.max_bytes:
            return
        excess, passed_over = self.used_bytes - self.max_bytes * _TRIMMED_TO, 0
        while excess > 0 and (oldest := await self.query(index.least_recently_used, passed_over)):
            sizes = {}
            for key, size in oldest:
                if excess > 0:
                    sizes[key] = size
                    excess -= size
            left = await self._delete_what_can_be([*sizes])
            excess, passed_over = excess + sum(sizes[key] for key in left), passed_over + len(left)
        if excess > 0:  # to try every one of them again each second would gain nothing
            self._trim_again_at = time.monotonic() + _RECOUNT_SECONDS
        await self._count()

    async def _delete_what_can_be(self, keys: Sequence[Key]) -> list[Key]:
        """Deletes these entries, and gives the keys that could not be deleted."""
        try:
            await self.delete(keys)
        except NotAllDeleted as failed:
            if new := [key for key in failed.causes if key not in self._undeletable]:
                self._undeletable.update(new)
                said = "%d of the durable store's entries cannot be deleted, such as %s: %s"
                logger.warning(said, len(new), new[0], failed.causes[new[0]])
            return [*failed.causes]
        return []

    async def _count(self) -> int:
        self._counted_at, before = time.monotonic(), self.used_bytes
        counted = await self.query(index.total_bytes)
        self.used_bytes += counted - before  # which keeps what was written meanwhile
        return counted

    async def reconcile(self) -> bool:
        """Makes the index match the store, unless some server has done so today."""
        started = time.time()
        is_due = started - await self.query(index.reconciled_at, self._url) > _RECONCILE_SECONDS
        if not (is_due or await self._has_lost_entries()):
            return False
        seen: set[int] = set()
        async for sizes in self._objects.sizes():
            seen.update(int(key[:_PREFIX_DIGITS], 16) for key in sizes)
            odd = await self._unindexed_among(sizes)
            for start in range(0, len(odd), _BATCH):
                keys = odd[start : start + _BATCH]
                entries = dict(zip(keys, await self.get_many(keys), strict=True))
                await self.query(index.add_entries, {k: v for k, v in entries.items() if v})
                await self._delete_what_can_be([key for key in keys if not entries[key]])
        keys = [Key("")]
        while keys := await self.query(index.keys_after, keys[-1], started):
            gone = [key for key in keys if int(key[:_PREFIX_DIGITS], 16) not in seen]
            await self.query(index.remove_entries, gone)
        await self.query(index.set_reconciled, self._url, started)
        self._counted_at = -float(_RECOUNT_SECONDS)
        return True

    async def _has_lost_entries(self) -> bool:
        """Says whether a sample of the index has entries that are damaged or gone.

        Nothing rewrites the least recently used, and a power cut damages the newest.
        """
        return bool(await self.damaged(await self.query(index.oldest_and_newest, _SAMPLED)))


async def in_batches(keys: AsyncIterator[Key]) -> AsyncIterator[list[Key]]:
    batch = []
    async for key in keys:
        batch.append(key)
        if len(batch) == _BATCH:
            yield batch
            batch = []
    if batch:
        yield batch
