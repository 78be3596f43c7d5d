"""The interface of every place that keeps entries, and the base of every wrapper around one."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from cukiln_core.errors import Error
from cukiln_core.requests import Key


class StoreError(Error):
    """The store could not do what was asked. An absent entry is never an error."""


class StoreTimeout(StoreError):
    """The store did not answer, so asking again would cost another wait."""


class NotAllDeleted(StoreError):
    """Some keys could not be deleted. Every other key has been."""

    def __init__(self, causes: Mapping[Key, str]) -> None:
        super().__init__(next(iter(causes.values())))
        self.causes = causes


class Store(Protocol):
    """A place that keeps entries by key. Each method may raise StoreError."""

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]: ...

    async def put(self, key: Key, entry: bytes) -> None: ...

    async def delete(self, keys: Sequence[Key]) -> None: ...

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        """Marks entries as just used, and says which of them are there."""

    def scan(self) -> AsyncIterator[Key]:
        """Yields every key, in any order.

        One may come twice, and one added meanwhile not at all.
        """


class Wrapper:
    """Passes each call on, inside `_around`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        with self._around():
            return await self._store.get_many(keys)

    async def put(self, key: Key, entry: bytes) -> None:
        with self._around():
            await self._store.put(key, entry)

    async def delete(self, keys: Sequence[Key]) -> None:
        with self._around():
            await self._store.delete(keys)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        with self._around():
            return await self._store.touch(keys)

    async def scan(self) -> AsyncIterator[Key]:
        with self._around():
            async for key in self._store.scan():
                yield key

    def _around(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
