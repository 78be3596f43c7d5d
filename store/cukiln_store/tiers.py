"""A fast store in front of a slower one. For more tiers, the slower one is a Tiers too."""

import contextlib
from collections.abc import Sequence

from cukiln_core.requests import Key
from cukiln_store.store import Store, StoreError, Wrapper


class Tiers(Wrapper):
    """Writes and scans go to the slow store. Reads fill the fast one, and survive its faults."""

    def __init__(self, fast: Store, slow: Store) -> None:
        super().__init__(slow)
        self._fast = fast
        self._generation = 0

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        generation = self._generation
        try:
            found = dict(zip(keys, await self._fast.get_many(keys), strict=True))
        except StoreError:
            return await self._store.get_many(keys)
        if missing := [key for key, entry in found.items() if entry is None]:
            for key, entry in zip(missing, await self._store.get_many(missing), strict=True):
                found[key] = entry
                # What was read before an eviction must not be kept after it.
                if entry is not None and generation == self._generation:
                    with contextlib.suppress(StoreError):
                        await self._fast.put(key, entry)
        return [found[key] for key in keys]

    async def put(self, key: Key, entry: bytes) -> None:
        await self._store.put(key, entry)
        await self.evict([key])

    async def delete(self, keys: Sequence[Key]) -> None:
        await self._store.delete(keys)  # first, or a read could fill the fast store again
        await self.evict(keys)

    async def evict(self, keys: Sequence[Key]) -> None:
        """Removes entries from the fast store alone."""
        self._generation += 1
        await self._fast.delete(keys)
