"""Removes entries, and follows the log of purges for this server's memory and its clients."""

import asyncio
import contextlib
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from redis.asyncio import Redis
from redis.exceptions import RedisError
from sqlalchemy.exc import IntegrityError, SQLAlchemyError

from cukiln_compilers.all_compilers import compiler_of
from cukiln_core.entries import IntermediateEntry
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import KEY_PATTERN, Key, digest_of_key
from cukiln_server.background import Outage
from cukiln_server.db.database import Database
from cukiln_server.db.purges import (
    Purge,
    add_purge,
    forget_purges,
    purges_after,
    purges_after_epoch,
)
from cukiln_server.db.requests import (
    RequestKeys,
    find_request,
    keys_beginning,
    mark_purged,
    matching,
    with_keys,
    written_by,
)
from cukiln_server.db.sources import erase_sources, unrecorded_failures
from cukiln_server.db.tables import failures, tuning_records
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.tuning import delete_records, matching_records
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.schemas import PurgeBody, Purged, PurgedSince
from cukiln_server.storage.entry_cache import EntryCache
from cukiln_server.storage.writer_search import keys_written_by
from cukiln_store.known_purges import EPOCH_NAME, KnownPurges
from cukiln_store.shared_cache import read_entry
from cukiln_store.store import StoreError

_REFRESH_SECONDS = 1.0
# Clients are told only once every server has forgotten, or one could fetch the entry back.
_SETTLE_SECONDS = 3 * _REFRESH_SECONDS
_MAX_KERNELS_NAMED = 100
_MAX_COLLISIONS = 10


class Purges:
    def __init__(
        self,
        database: Database,
        write_buffer: WriteBuffer,
        cache: EntryCache,
        redis: Redis,
        known: KnownPurges | None = None,
        after_erasing: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._after_erasing = after_erasing
        self._known = known or KnownPurges()
        self._database = database
        self._write_buffer = write_buffer
        self._cache = cache
        self._redis = redis
        self._last_seen, self._last_epoch = 0, ""
        self._unannounced: set[Key] = set()  # of purges that failed part of the way
        self._outage = Outage("purges cannot be followed", SQLAlchemyError)
        self._forgettable = self._forgotten = 0  # the numbers before which the log is not needed
        self._reading = asyncio.Lock()
        self._settling: deque[tuple[float, Purge]] = deque()
        # The newest purges, as many as a reply may name, and the epoch that they follow.
        self._announced: deque[Purge] = deque()
        self._epoch_before = ""

    @property
    def epoch(self) -> str:
        """Gives a name that changes with each purge. It is empty before the first."""
        return self._announced[-1].epoch if self._announced else self._epoch_before

    def since(self, epoch: str) -> PurgedSince:
        """Names the keys by their digests, since a key opens its entry once it is built again."""
        epochs = [self._epoch_before, *(purge.epoch for purge in self._announced)]
        if epoch not in epochs and self._epoch_before:
            return PurgedSince(epoch=self.epoch, digests=None)
        later = list(self._announced)[epochs.index(epoch) if epoch in epochs else 0 :]
        digests = [digest_of_key(key) for each in later for key in each.keys]
        return PurgedSince(epoch=self.epoch, digests=digests)

    async def purge(self, wanted: PurgeBody) -> Purged:
        """Removes all that meets the conditions.

        May raise StoreError or SQLAlchemyError, and is then safe to repeat.
        """
        if wanted.key and not re.fullmatch(KEY_PATTERN, wanted.key):
            wanted = wanted.model_copy(update={"key": await self._whole_key(wanted.key)})
        found, keys = await (self._of_writer(wanted) if wanted.writer else self._matching(wanted))
        held = sum(await self._cache.holds(list(keys)))
        records = await in_sql_thread(self._database.run, matching_records, wanted)
        if (keys or records) and not wanted.dry_run:
            await self._delete(keys, records)
        if wanted.source and not wanted.dry_run:  # last, since a repeat finds the keys by them
            await in_sql_thread(erase_sources, self._database, wanted, [*keys])
            if self._after_erasing:
                await self._after_erasing()
        kernels = Counter(each.kernel for each in found).most_common(_MAX_KERNELS_NAMED)
        return Purged(keys=len(keys), stored=held, kernels=dict(kernels), tuning=len(records))

    async def _whole_key(self, start: str) -> Key:
        keys = await self._write_buffer.read(keys_beginning, start, tuning_records, failures)
        if not keys:
            raise ConfigurationError(f"no recorded key begins with {start}")
        if len(keys) > 1:
            raise ConfigurationError(f"several keys begin with {start}; give more of its digits")
        return keys[0]

    async def _matching(self, wanted: PurgeBody) -> tuple[list[RequestKeys], set[Key]]:
        """Gives the recorded requests, and the keys of all the entries."""
        found = await self._write_buffer.read(matching, wanted)
        keys = {key for each in found for key in (each.key, each.bytecode_key)}
        if wanted.key and (found or wanted.conditions == {"key"}):  # it may outlive its record
            keys |= {Key(wanted.key), *await self._keys_behind(Key(wanted.key))}
        if wanted.source:
            for key in await self._write_buffer.read(unrecorded_failures, wanted):
                keys.update(await self._keys_behind(key))
        if wanted.toolchain and wanted.conditions <= {"toolchain", "older_than"}:
            keys |= await self._cache.unrecorded(wanted.toolchain, wanted.older_than)
        return found, keys

    async def _of_writer(self, wanted: PurgeBody) -> tuple[list[RequestKeys], set[Key]]:
        """Gives a writer's recorded requests, and the keys of its entries.

        Leaves a stage that another has written, even if one of this writer's leads to it.
        """
        assert wanted.writer
        recorded = await self._write_buffer.read(written_by, wanted.writer)
        keys = await keys_written_by(self._cache, wanted.writer, recorded)
        others = wanted.model_copy(update={"writer": None, "source": False})
        if others.conditions:
            keys &= (await self._matching(others))[1]
        return await self._write_buffer.read(with_keys, [*keys]), keys

    async def _keys_behind(self, key: Key) -> list[Key]:
        """Gives both keys of a stored first stage, or those of a stored output's pieces.

        Only a purge by key needs the latter, since pieces meet any other condition by themselves.
        """
        if not (stored := await read_entry(self._cache, key)):
            return []
        if isinstance(stored.entry, IntermediateEntry):
            return [key, stored.entry.next_key]
        request = await self._write_buffer.read(find_request, key)
        return compiler_of(request).keys_of_pieces(request, stored.entry) if request else []

    async def _delete(self, keys: set[Key], records: list[Key]) -> None:
        try:
            # The cache comes first, or a server that has dropped its copy would read it again.
            await self._cache.delete(list(keys))
            await in_sql_thread(self._database.run, delete_records, records)
            await in_sql_thread(self._database.run, mark_purged, [*keys])
            await self.announce(keys.union(records))
        except BaseException:
            self._unannounced.update(keys, records)  # a repeat may no longer find them
            raise

    async def announce(self, keys: set[Key]) -> None:
        """Has every server and client drop its copies. May raise SQLAlchemyError."""
        await in_sql_thread(self._log, keys)
        await self.refresh()
        await self.repeat_lost()

    async def repeat_lost(self) -> None:
        """Redis holds the epoch of its last purge, which a snapshot or a replica sets back."""
        if not self._last_epoch:
            return
        with contextlib.suppress(RedisError, SQLAlchemyError, StoreError):
            last_epoch, held = self._last_epoch, await self._redis.get(EPOCH_NAME)
            if (epoch := held.decode() if isinstance(held, bytes) else "") == last_epoch:
                return
            if lost := await in_sql_thread(self._database.run, purges_after_epoch, epoch):
                await self._cache.redis.delete(keys := [k for each in lost for k in each.keys])
                await self._cache.evict(keys)
            if lost or not epoch:
                await self._redis.set(EPOCH_NAME, lost[-1].epoch if lost else last_epoch)
            elif last_epoch == self._last_epoch:  # Redis is ahead of us, or knew another database
                self._known.up_to_date_epoch = epoch

    def _log(self, keys: set[Key]) -> None:
        for _ in range(_MAX_COLLISIONS):
            with contextlib.suppress(IntegrityError):
                return self._database.run(add_purge, keys)
        return self._database.run(add_purge, keys)

    async def refresh(self, settle_seconds: float = _SETTLE_SECONDS) -> None:
        async with self._reading:
            with self._outage:
                if new := await in_sql_thread(self._database.run, purges_after, self._last_seen):
                    for purge in new:
                        self._known.add(purge.epoch, purge.keys)
                    await self._cache.evict([key for each in new for key in each.keys])
                    self._last_seen, self._last_epoch, _ = new[-1]
                    self._settling += ((time.monotonic() + settle_seconds, each) for each in new)
        while self._settling and self._settling[0][0] <= time.monotonic():
            _, settled = self._settling.popleft()
            # Again, since another server may have had a copy on its way to Redis.
            await self._cache.evict_from_memory(settled.keys)
            self._announced.append(settled)
        named = sum(len(purge.keys) for purge in self._announced)
        while named > MAX_LISTED:
            oldest = self._announced.popleft()
            named, self._epoch_before = named - len(oldest.keys), oldest.epoch
            self._forgettable = oldest.number

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.refresh()
            await self.repeat_lost()
            if keys := {*self._unannounced}:
                with contextlib.suppress(SQLAlchemyError):
                    await self.announce(keys)
                    self._unannounced -= keys
            if (number := self._forgettable) > self._forgotten:
                with contextlib.suppress(SQLAlchemyError):
                    await in_sql_thread(self._database.run, forget_purges, number)
                    self._forgotten = number
