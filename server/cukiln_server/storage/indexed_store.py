"""The durable store with its index in SQL, which keeps it within its size."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.keys import Key
from cukiln_server.db import stored_entries as index
from cukiln_server.db.database import Database, Found
from cukiln_server.db.threads import in_sql_thread
from cukiln_store.checksums import Checksums
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.metrics import Metrics
from cukiln_store.object_store import ObjectStore
from cukiln_store.store import StoreError, Wrapper

_BATCH, _SAMPLED = 256, 8
_RECOUNT_SECONDS = 60  # for what other servers have written
_RECONCILE_SECONDS = 86_400
_TRIMMED_TO = 0.95
_PREFIX_DIGITS = 15  # enough to tell keys apart, and a million take little memory


class IndexedStore(Wrapper):
    def __init__(self, url: str, max_bytes: int, database: Database) -> None:
        self._breaker = CircuitBreaker(ObjectStore(url))
        checked = Checksums(self._breaker)
        # Apart, since a full store can still be read.
        self._reads = Metrics(checked, "the durable store cannot be read")
        self._writes = Metrics(checked, "the durable store cannot be written")
        super().__init__(self._reads)
        self.max_bytes, self._database = max_bytes, database
        self.used_bytes = 0
        self._counted_at = -float(_RECOUNT_SECONDS)
        self._url = url
        self.close = self._breaker.close

    @property
    def is_failing(self) -> bool:
        return bool(self._reads.failures or self._writes.failures)

    async def put(self, key: Key, entry: bytes) -> None:
        await self._writes.put(key, entry)
        with contextlib.suppress(StoreError):  # its next use finds it unlisted, and puts it again
            await self.query(index.add_entries, {key: entry})
            self.used_bytes += len(entry)

    async def delete(self, keys: Sequence[Key]) -> None:
        if keys:
            await self._reads.delete(keys)
            await self.query(index.remove_entries, keys)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        found = await self.query(index.mark_used, keys)
        return [key in found for key in keys]

    async def query(self, query: Callable[..., Found], *arguments: Any) -> Found:
        try:
            return await in_sql_thread(self._database.run, query, *arguments)
        except SQLAlchemyError as error:
            raise StoreError("the store's index cannot be used, since SQL is failing") from error

    async def trim(self) -> None:
        is_due = time.monotonic() - self._counted_at > _RECOUNT_SECONDS
        if self.used_bytes <= self.max_bytes and not is_due:
            return
        if (counted := await self._count()) <= self.max_bytes:
            return
        excess = counted - self.max_bytes * _TRIMMED_TO
        while excess > 0 and (oldest := await self.query(index.least_recently_used)):
            keys = []
            for key, size in oldest:
                if excess > 0:
                    keys.append(key)
                    excess -= size
            await self.delete(keys)
        await self._count()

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
        async for keys in in_batches(self.scan()):
            seen.update(int(key[:_PREFIX_DIGITS], 16) for key in keys)
            if new := await self.query(index.unlisted, keys):
                entries = dict(zip(new, await self.get_many(new), strict=True))
                await self.query(index.add_entries, {k: v for k, v in entries.items() if v})
                await self.delete([key for key, entry in entries.items() if not entry])
        keys = [Key("")]
        while keys := await self.query(index.keys_after, keys[-1], started):
            gone = [key for key in keys if int(key[:_PREFIX_DIGITS], 16) not in seen]
            await self.query(index.remove_entries, gone)
        await self.query(index.set_reconciled, self._url, started)
        self._counted_at = -float(_RECOUNT_SECONDS)
        return True

    async def _has_lost_entries(self) -> bool:
        """As when it was emptied. The least recently used are the ones that nothing rewrites."""
        oldest = [key for key, _ in await self.query(index.least_recently_used)][:_SAMPLED]
        return not all(await self._reads.touch(oldest))


async def in_batches(keys: AsyncIterator[Key]) -> AsyncIterator[list[Key]]:
    batch = []
    async for key in keys:
        batch.append(key)
        if len(batch) == _BATCH:
            yield batch
            batch = []
    if batch:
        yield batch
