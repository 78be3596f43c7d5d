"""Entries as objects, in a folder, S3, GCS or Azure: `entries/KE/KEY` for each."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, from_url

from cukiln_core.errors import ConfigurationError
from cukiln_core.requests import KEY_PATTERN, Key
from cukiln_store.object_errors import cause_of, code_of, is_away, is_transient
from cukiln_store.object_settings import check_variables, explained, relies_on_a_profile
from cukiln_store.store import NotAllDeleted, StoreError, StoreTimeout

logger = logging.getLogger("cukiln.store")

# A client may be waiting for a read, and gives up on a server that is silent for 6 s.
READ_SECONDS, _WRITE_SECONDS = 3, 30
_AT_ONCE = 64
_PROBE_PATH = "entries/probe"  # the rights may reach no further than the entries
# obstore would go on retrying for three minutes.
_RETRIES: Any = {"max_retries": 1, "retry_timeout": timedelta(seconds=READ_SECONDS)}


class ObjectStore:
    def __init__(self, url: str) -> None:
        """`url` may be a folder's absolute path. Raises ConfigurationError. It asks no server."""
        self._url = url
        self._objects: Any
        try:
            if "://" in url:
                check_variables(url)
                self._objects = from_url(url, retry_config=_RETRIES)
            else:
                self._objects = LocalStore(url, mkdir=True)
        except ConfigurationError:
            raise
        except (BaseError, OSError, ValueError) as error:
            cause = explained(url, error) if "://" in url else cause_of(error)
            raise ConfigurationError(f"cannot use --store-url: {cause}") from None

    async def check_settings(self) -> None:
        """Raises ConfigurationError if the store refuses them. One that is away may come back."""
        objects = self._objects
        steps: dict[str, Callable[[], Awaitable[object]]] = {
            "list": lambda: anext(obstore.list(objects, "entries", chunk_size=1), None),
            "write": lambda: obstore.put_async(objects, _PROBE_PATH, b"!", use_multipart=False),
            "read": lambda: obstore.get_async(objects, _PROBE_PATH),
            "delete": lambda: obstore.delete_async(objects, _PROBE_PATH),
        }
        for action, step in steps.items():
            try:
                async with asyncio.timeout(2 * READ_SECONDS):
                    await step()
            except Exception as error:  # a panic has no class that can be imported
                if isinstance(error, FileNotFoundError) and action in ("read", "delete"):
                    continue  # another server is starting, and has deleted the probe
                said = f"cannot {action} objects at --store-url: {explained(self._url, error)}"
                if not is_transient(error) or relies_on_a_profile(self._url):
                    raise ConfigurationError(said) from None
                logger.warning("starting without the durable store for now: %s", said)
                return

    async def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        if len(keys) == 1:  # most are, and a task would cost as much as the read
            return [await self._get(keys[0])]
        return await _in_batches(self._get, keys)

    async def put(self, key: Key, entry: bytes) -> None:
        async with within(_WRITE_SECONDS):
            await obstore.put_async(self._objects, path_of(key), entry, use_multipart=False)

    async def delete(self, keys: Sequence[Key]) -> None:
        causes: dict[Key, str] = {}

        async def attempt(key: Key) -> None:
            try:
                await self._delete(key)
            except StoreError as error:
                if isinstance(error, StoreTimeout) or is_away(error.__cause__):
                    raise
                causes[key] = str(error)

        await _in_batches(attempt, keys)
        if causes:
            raise NotAllDeleted(causes)

    async def touch(self, keys: Sequence[Key]) -> list[bool]:
        return await _in_batches(self._has, keys)

    async def scan(self) -> AsyncIterator[Key]:
        async for page in self.sizes():
            for key in page:
                yield key

    async def sizes(self) -> AsyncIterator[dict[Key, int]]:
        """Yields the size of every object by its key, a page at a time."""
        pages = obstore.list(self._objects, "entries", chunk_size=1000)
        while True:
            async with within(_WRITE_SECONDS):
                page = await anext(pages, None)
            if not page:
                return
            named = ((Key(each["path"].rpartition("/")[2]), each["size"]) for each in page)
            yield {key: size for key, size in named if is_key(key)}

    async def _get(self, key: Key) -> bytes | None:
        async with within(READ_SECONDS):
            with _allowing_absence():
                reply = await obstore.get_async(self._objects, path_of(key))
                return bytes(await reply.bytes_async())
        return None

    async def _has(self, key: Key) -> bool:
        async with within(READ_SECONDS):
            with _allowing_absence():
                return bool(await obstore.head_async(self._objects, path_of(key)))
        return False

    async def _delete(self, key: Key) -> None:
        async with within(READ_SECONDS):
            with _allowing_absence():
                await obstore.delete_async(self._objects, path_of(key))


def is_key(name: str) -> bool:
    return bool(re.fullmatch(KEY_PATTERN, name))


def path_of(key: Key) -> str:
    return f"entries/{key[:2]}/{key}"


async def _in_batches(call: Any, keys: Sequence[Key]) -> list[Any]:
    results: list[Any] = []
    for start in range(0, len(keys), _AT_ONCE):
        results += await asyncio.gather(*map(call, keys[start : start + _AT_ONCE]))
    return results


@contextlib.asynccontextmanager
async def within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise StoreTimeout(f"the store gave no answer in {seconds} s") from None
    except Exception as error:  # a panic has no class that can be imported
        raise StoreError(f"the store failed: {cause_of(error)}") from error


@contextlib.contextmanager
def _allowing_absence() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if code_of(error) in ("NoSuchBucket", "ContainerNotFound"):
            raise
