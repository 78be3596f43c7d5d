"""Entries as objects, in a folder, S3, GCS or Azure: `entries/KE/KEY` for each."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, from_url

from cukiln_core.errors import ConfigurationError
from cukiln_core.keys import Key
from cukiln_store.store import StoreError, StoreTimeout

# A client may be waiting for a read, and gives up on a server that is silent for 6 s.
_READ_SECONDS, _WRITE_SECONDS = 3, 30
_AT_ONCE = 64
# obstore would go on retrying for three minutes.
_RETRIES: Any = {"max_retries": 1, "retry_timeout": timedelta(seconds=_READ_SECONDS)}


class ObjectStore:
    def __init__(self, url: str) -> None:
        """`url` may be a folder's absolute path. Raises ConfigurationError. It asks no server."""
        self._objects: Any
        try:
            if "://" in url:
                self._objects = from_url(url, retry_config=_RETRIES)
            else:
                self._objects = LocalStore(url, mkdir=True)
        except (BaseError, OSError, ValueError) as error:
            raise ConfigurationError(f"cannot use --store-url: {_first_line(error)}") from None

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        if len(keys) == 1:  # most are, and a task would cost as much as the read
            return [await self._get(keys[0])]
        return await _in_batches(self._get, keys)

    async def put(self, key: Key, entry: bytes) -> None:
        async with _within(_WRITE_SECONDS):
            await obstore.put_async(self._objects, _path(key), entry, use_multipart=False)

    async def delete(self, keys: Sequence[Key]) -> None:
        await _in_batches(self._delete, keys)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        return await _in_batches(self._has, keys)

    async def scan(self) -> AsyncIterator[Key]:
        pages = obstore.list(self._objects, "entries", chunk_size=1000)
        while True:
            async with _within(_WRITE_SECONDS):
                page = await anext(pages, None)
            if not page:
                return
            for each in page:
                if found := re.search("/([0-9a-f]{64})$", each["path"]):
                    yield Key(found[1])

    async def _get(self, key: Key) -> bytes | None:
        async with _within(_READ_SECONDS):
            with contextlib.suppress(FileNotFoundError):
                reply = await obstore.get_async(self._objects, _path(key))
                return bytes(await reply.bytes_async())
        return None

    async def _has(self, key: Key) -> bool:
        async with _within(_READ_SECONDS):
            with contextlib.suppress(FileNotFoundError):
                return bool(await obstore.head_async(self._objects, _path(key)))
        return False

    async def _delete(self, key: Key) -> None:
        async with _within(_READ_SECONDS):
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._objects, _path(key))


def _path(key: Key) -> str:
    return f"entries/{key[:2]}/{key}"


async def _in_batches(call: Any, keys: Sequence[Key]) -> list[Any]:
    results: list[Any] = []
    for start in range(0, len(keys), _AT_ONCE):
        results += await asyncio.gather(*map(call, keys[start : start + _AT_ONCE]))
    return results


@contextlib.asynccontextmanager
async def _within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise StoreTimeout(f"the store gave no answer in {seconds} s") from None
    except (BaseError, OSError) as error:
        raise StoreError(f"the store failed: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
