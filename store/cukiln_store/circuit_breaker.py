"""Makes a store that has stopped answering cost one wait, however many callers it has."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from cukiln_core.keys import BytecodeKey, Key
from cukiln_store.store import Store, StoreError, StoreTimeout

_PROBED_KEY = BytecodeKey("0" * 64)


class CircuitBreaker:
    """After a timeout every call fails at once, until the store answers a background probe."""

    def __init__(self, store: Store, probe_seconds: float = 0.25) -> None:
        self._store = store
        self._probe_seconds = probe_seconds
        self._probe: asyncio.Task[None] | None = None
        self.is_failing = False  # whether the latest call failed

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        with self._unless_open():
            return await self._store.get_many(keys)

    async def put(self, key: Key, entry: bytes) -> None:
        with self._unless_open():
            await self._store.put(key, entry)

    async def delete(self, keys: Sequence[Key]) -> None:
        with self._unless_open():
            await self._store.delete(keys)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        with self._unless_open():
            return await self._store.touch(keys)

    def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe:
            probe.cancel()

    @contextlib.contextmanager
    def _unless_open(self) -> Iterator[None]:
        if self._probe:
            raise StoreTimeout("the store has not answered since its last timeout")
        try:
            yield
        except StoreError as error:
            self.is_failing = True
            if isinstance(error, StoreTimeout) and not self._probe:
                self._probe = asyncio.create_task(self._await_an_answer())
            raise
        self.is_failing = False

    async def _await_an_answer(self) -> None:
        while self._probe:
            await asyncio.sleep(self._probe_seconds)
            with contextlib.suppress(StoreError):
                await self._store.touch([_PROBED_KEY])
                self._probe, self.is_failing = None, False
