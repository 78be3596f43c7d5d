"""Makes a store that has stopped answering cost one wait, however many callers it has."""

import asyncio
import contextlib
from collections.abc import Iterator

from cukiln_core.requests import Key
from cukiln_store.store import Store, StoreError, StoreTimeout, Wrapper

_PROBED_KEY = Key("0" * 64)


class CircuitBreaker(Wrapper):
    """Guards a store that may stop answering.

    After a timeout every call fails at once, until the store answers a background probe.
    """

    def __init__(self, store: Store, probe_seconds: float = 0.25) -> None:
        super().__init__(store)
        self._probe_seconds = probe_seconds
        self._probe: asyncio.Task[None] | None = None

    def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe:
            probe.cancel()

    def _around(self) -> contextlib.AbstractContextManager[None]:
        return self.guarding()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Treats the block as one call to the store."""
        if self._probe:
            raise StoreTimeout("the store has not answered since its last timeout")
        try:
            yield
        except StoreTimeout:
            self._probe = self._probe or asyncio.create_task(self._await_recovery())
            raise

    async def _await_recovery(self) -> None:
        while self._probe:
            await asyncio.sleep(self._probe_seconds)
            with contextlib.suppress(StoreError):
                await self._store.touch([_PROBED_KEY])
                self._probe = None
