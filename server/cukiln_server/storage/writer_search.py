"""Finds a writer's entries by what they say themselves, since a record may be lost or outdated."""

from collections.abc import Collection

from cukiln_core.entries import origin_of
from cukiln_core.requests import Key
from cukiln_server.db import stored_entries as index
from cukiln_server.storage.entry_cache import EntryCache
from cukiln_server.storage.indexed_store import IndexedStore, in_batches
from cukiln_store.store import Store

_READ_AT_ONCE = 16


async def keys_written_by(cache: EntryCache, writer: str, recorded: Collection[Key]) -> set[Key]:
    """Reads all of Redis, and lists the durable store. May raise StoreError.

    `recorded` has the keys that SQL last saw from this writer. Each counts unless it now has
    another's entry, since clients may hold one that no tier does.
    """
    unwritten = cache.unwritten.items()
    keys = {key for key, entry in unwritten if origin_of(entry).writer == writer}
    for tier in (cache.memory, cache.redis):
        async for batch in in_batches(tier.scan()):
            keys |= _of(writer, await _writers(tier, batch))
    if cache.durable:
        keys |= await _in_the_durable_store(cache.durable, writer)
    others = [key for key in recorded if key not in keys]
    held = await _writers(cache.shared, others)
    return keys | {key for key in others if held.get(key, writer) == writer}


async def _in_the_durable_store(durable: IndexedStore, writer: str) -> set[Key]:
    keys = set(await durable.query(index.written_by, writer))
    async for unindexed in durable.unindexed():
        keys |= _of(writer, await _writers(durable, unindexed))
    return keys


async def _writers(store: Store, keys: list[Key]) -> dict[Key, str | None]:
    """Gives the writer of each key that has a whole entry."""
    writers: dict[Key, str | None] = {}
    for start in range(0, len(keys), _READ_AT_ONCE):
        some = keys[start : start + _READ_AT_ONCE]
        found = zip(some, await store.get_many(some), strict=True)
        writers |= {key: origin_of(entry).writer for key, entry in found if entry}
    return writers


def _of(writer: str, writers: dict[Key, str | None]) -> set[Key]:
    return {key for key, its_writer in writers.items() if its_writer == writer}
