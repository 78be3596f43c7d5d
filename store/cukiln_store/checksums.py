"""Makes a damaged entry a miss, so that it is built again."""

import asyncio
import logging
from collections.abc import Sequence

from cukiln_core.entries import check_entry
from cukiln_core.errors import DamagedEntry
from cukiln_core.limits import MAX_BYTES_ON_A_LOOP
from cukiln_core.requests import Key
from cukiln_store.store import Wrapper

logger = logging.getLogger("cukiln.store")


class Checksums(Wrapper):
    """Costs one SHA-256 for each entry read."""

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        found = await self._store.get_many(keys)
        checked = map(_if_whole, keys, found)
        is_heavy = sum(len(entry or b"") for entry in found) > MAX_BYTES_ON_A_LOOP
        return await asyncio.to_thread(list, checked) if is_heavy else list(checked)


def _if_whole(key: Key, entry: bytes | None) -> bytes | None:
    try:
        if entry is not None:
            check_entry(entry, key)
    except DamagedEntry as damage:
        logger.warning("cannot read entry %s: %s", key, damage)
        return None
    return entry
