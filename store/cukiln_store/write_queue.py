"""Copies entries to a store in the background, so that nobody waits for the write."""

import asyncio
import contextlib
from collections.abc import Iterable

from cachetools import TTLCache

from cukiln_core.limits import MIB
from cukiln_core.requests import Key
from cukiln_store.store import Store, StoreError

_WRITERS = 8
_MAX_BYTES, _BACKLOG_BYTES = 256 * MIB, 16 * MIB
_RETRY_SECONDS = 1.0
# Longer than any server takes to learn of a purge.
_RECENT_SECONDS, _MAX_RECENT = 30, 100_000


class WriteQueue:
    def __init__(self, store: Store, retries: bool) -> None:
        self._store, self._retries = store, retries
        self.waiting: dict[Key, bytes] = {}
        self._bytes = 0
        self._order: asyncio.Queue[Key] = asyncio.Queue()
        self._recent: TTLCache[Key, bool] = TTLCache(_MAX_RECENT, _RECENT_SECONDS)
        self.has_overflowed = self.is_failing = False

    @property
    def has_backlog(self) -> bool:
        return self._bytes > _BACKLOG_BYTES

    def add(self, key: Key, entry: bytes) -> None:
        if self._bytes + len(entry) > _MAX_BYTES:
            self.has_overflowed = True
        elif key not in self.waiting:
            self.waiting[key] = entry
            self._bytes += len(entry)
            self._order.put_nowait(key)

    def discard(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._bytes -= len(self.waiting.pop(key, b""))

    async def undo(self, keys: Iterable[Key]) -> None:
        """Takes back our copies of keys that another server has purged, even if they came later."""
        self.discard(keys := [*keys])
        with contextlib.suppress(StoreError):
            await self._store.delete([key for key in keys if self._recent.pop(key, False)])

    async def keep_writing(self) -> None:
        async with asyncio.TaskGroup() as writers:
            for _ in range(_WRITERS):
                writers.create_task(self._write_in_turn())

    async def drain(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self.is_failing else seconds):
                await self._order.join()

    async def _write_in_turn(self) -> None:
        while True:
            if entry := self.waiting.get(key := await self._order.get()):
                await self._write(key, entry)
            self._order.task_done()

    async def _write(self, key: Key, entry: bytes) -> None:
        self._recent[key] = True
        try:
            await self._store.put(key, entry)
            self.is_failing = False
            if key not in self.waiting:  # it was purged meanwhile
                await self._store.delete([key])
        except StoreError:
            self.is_failing = True
            if self._retries:
                await asyncio.sleep(_RETRY_SECONDS)
                self._order.put_nowait(key)
                return
        if self.waiting.get(key) is entry:
            self.discard([key])
