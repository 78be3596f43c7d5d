"""The object store in a folder, where one damaged file must cost no more than its own entry."""

import asyncio
import contextlib
import errno
import logging
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MAX_RESULT_BYTES
from cukiln_core.requests import Key
from cukiln_store.object_store import READ_SECONDS, ObjectStore, is_key, path_of, within
from cukiln_store.store import StoreError

logger = logging.getLogger("cukiln.store")

_UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ELOOP)
# Each is about one file. Running out of descriptors or memory is no damage.
_DAMAGED = (errno.EIO, errno.EACCES, errno.ELOOP, errno.EBADMSG, errno.EUCLEAN)
_MAX_FILE_BYTES = 2 * MAX_RESULT_BYTES
_ABANDONED_SECONDS = 600  # far longer than a write may take


class FolderStore(ObjectStore):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._folder = Path(folder)
        self._threads = ThreadPoolExecutor(4)  # our own, since a frozen disk would keep them all

    async def check_settings(self) -> None:
        """Raises ConfigurationError if the folder can never be used.

        A full disk may have room again, and its entries can be read meanwhile.
        """
        for folder in (self._folder, self._folder / "entries"):
            try:
                os.scandir(folder).close()
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                if error.errno in _UNUSABLE:
                    cause = f"{folder}: {error.strerror}"
                    raise ConfigurationError(f"cannot use --store-url: {cause}") from None

    async def put(self, key: Key, entry: bytes) -> None:
        try:
            await super().put(key, entry)
        except StoreError as error:
            if not await self._clear_the_way(key, error):
                raise
            await super().put(key, entry)

    async def sizes(self) -> AsyncIterator[dict[Key, int]]:
        # obstore's listing ends at the first file that it cannot look at.
        try:
            names = await asyncio.to_thread(os.listdir, self._folder / "entries")
        except FileNotFoundError:
            return
        except OSError as error:
            raise StoreError(f"the store failed: {error}") from error
        for name in names:
            yield await asyncio.to_thread(_sizes_in, self._folder / "entries" / name)

    async def _get(self, key: Key) -> bytes | None:
        async with within(READ_SECONDS):
            looking = self._threads.submit(_may_be_an_entry, f"{self._folder}/{path_of(key)}")
            if not await asyncio.wrap_future(looking):
                return None
        try:
            return await super()._get(key)
        except StoreError as error:
            if _errno_of(error) == errno.ENOTDIR:
                return None
            if _errno_of(error) in _DAMAGED and os.path.lexists(self._folder / path_of(key)):
                logger.warning("cannot read entry %s: %s", key, error)
                return None
            raise

    async def _delete(self, key: Key) -> None:
        try:
            await super()._delete(key)
        except StoreError as error:
            if not await self._clear_the_way(key, error):
                raise

    async def _clear_the_way(self, key: Key, error: StoreError) -> bool:
        """Removes a folder in the place of the entry's file, or a file in that of its folder."""
        path = self._folder / path_of(key)
        with contextlib.suppress(OSError):
            if _errno_of(error) == errno.EISDIR:
                await asyncio.to_thread(shutil.rmtree, path)
            elif _errno_of(error) in (errno.ENOTDIR, errno.EEXIST, errno.ELOOP):
                await asyncio.to_thread(os.unlink, path := path.parent)
            else:
                return False
            logger.warning("removed %s, which was in the way of an entry", path)
            return True
        return False


def _errno_of(error: StoreError) -> int:
    found = re.search(r"\(os error (\d+)\)", str(error.__cause__))
    return int(found[1]) if found else 0


def _may_be_an_entry(file: str) -> bool:
    """Says whether a file is worth reading.

    To read a pipe or gigabytes would time out, and the whole store would seem to be away.
    """
    try:
        found = os.stat(file)
    except OSError as error:  # the read will name any other cause
        return error.errno != errno.ENOENT
    if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_FILE_BYTES:
        key = os.path.basename(file)
        logger.warning("cannot read entry %s: it is too large, or no plain file", key)
        return False
    return True


def _sizes_in(folder: Path) -> dict[Key, int]:
    """Gives the size of each entry in a folder.

    Also removes the files, named KEY#N, that obstore was writing when its server was killed.
    """
    sizes = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):
                found, key = (folder / name).lstat(), name.partition("#")[0]
                if is_key(name):
                    sizes[Key(name)] = found.st_size
                elif is_key(key) and found.st_mtime < time.time() - _ABANDONED_SECONDS:
                    (folder / name).unlink()
    return sizes
