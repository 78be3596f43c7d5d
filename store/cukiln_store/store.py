"""The interface of every place that keeps entries, and of every wrapper around one."""

from collections.abc import Sequence
from typing import Protocol

from cukiln_core.errors import Error
from cukiln_core.keys import Key


class StoreError(Error):
    """The store could not do what was asked. An absent entry is never an error."""


class StoreTimeout(StoreError):
    """The store did not answer, so asking again would cost another wait."""


class Store(Protocol):
    """Each method may raise StoreError."""

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]: ...

    async def put(self, key: Key, entry: bytes) -> None: ...

    async def delete(self, keys: Sequence[Key]) -> None: ...

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        """Marks entries as just used, and says which of them are there."""
