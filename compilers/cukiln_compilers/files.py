"""Looks at files without taking an error for an absence, as `os.path.exists` and its kin do."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable
from typing import Protocol

from cukiln_core.values import Json

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)


class Memo(Protocol):
    """Keeps what was derived from files for later processes.

    A topic names all that its content depends on. What is missing or damaged reads as None.
    """

    def metadata(self, *topic: str | None) -> Json: ...

    def set_metadata(self, content: Json, *topic: str | None) -> None: ...


class DeferredMemo:
    """Writes each topic once, at `flush`, so that no compile waits for a memo's writes."""

    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._unwritten: dict[tuple[str | None, ...], Json] = {}

    def metadata(self, *topic: str | None) -> Json:
        return self._unwritten.get(topic) or self._memo.metadata(*topic)

    def set_metadata(self, content: Json, *topic: str | None) -> None:
        self._unwritten[topic] = content

    def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, {}
        for topic, content in unwritten.copy().items():  # another thread may still add to it
            self._memo.set_metadata(content, *topic)


def status(path: str) -> os.stat_result | None:
    """Gives `os.stat` of a path, or None if this process can reach nothing there."""
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def stamp_of(path: str) -> tuple[int, ...]:
    """Gives a stamp that changes whenever the file does, or an empty one for no file.

    It holds the ctime, which cannot be set back.
    """
    if not (found := status(path)):
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def is_folder(path: str) -> bool:
    return bool((found := status(path)) and stat.S_ISDIR(found.st_mode))


def is_program(path: str) -> bool:
    return bool(
        (found := status(path)) and stat.S_ISREG(found.st_mode) and os.access(path, os.X_OK)
    )


def files_below(folder: str) -> list[str]:
    """Lists every file below a folder, following no link to a folder, as an identity requires."""
    paths = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                paths.append(entry.path)
            elif not entry.is_symlink():
                paths += files_below(entry.path)
    return paths


def package_files(folder: str, followed: frozenset[str] = frozenset()) -> list[str]:
    """Follows links to folders as an import does, since editable installs are made of them."""
    paths = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                paths.append(entry.path)
            elif entry.name == "__pycache__":
                continue
            elif not entry.is_symlink():
                paths += package_files(entry.path, followed)
            elif (target := os.path.realpath(entry.path)) not in followed:
                paths += package_files(entry.path, followed | {target})
    return paths


def write_whole(path: str, content: bytes | Iterable[bytes], mode: int = 0o666) -> None:
    """Writes a file by a rename, so that no reader sees a part of it."""
    unfinished = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)


def absolute(path: str) -> str:
    """Makes a path absolute, even in a folder that has been removed.

    It keeps each `..`, which may follow a link.
    """
    if os.path.isabs(path):
        return path
    try:
        return os.path.join(os.getcwd(), path)
    except FileNotFoundError:
        return os.path.join(f"/proc/{os.getpid()}/cwd", path)


def import_path() -> list[str]:
    """Gives the strings in `sys.path`, since Python passes over any other entry."""
    return [folder for folder in sys.path if isinstance(folder, str)]
