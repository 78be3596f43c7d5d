"""Reads files for their digests and directives, each version of a file only once."""

import hashlib
import os
import stat
import time
from collections.abc import Callable
from typing import TypeVar

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.directives import Directives, directives_of
from cukiln_compilers.files import status
from cukiln_core.errors import CannotCache

# Linux stamps files by this clock, which is up to a tick behind the usual one.
_CLOCK_REALTIME_COARSE = 5
_SECOND = 10**9
_MAX_FILES = 100_000
# What these paths lead to depends on the process that looks.
_OF_A_PROCESS = ("/proc/", "/dev/fd/", "/dev/std")

_Derived = TypeVar("_Derived")


def now() -> int:
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def has_changed_since(found: os.stat_result, moment: int) -> bool:
    """Says whether a file may have changed at or after this moment.

    Some file systems keep only whole seconds, or pairs of them.
    """
    changed_at = found.st_ctime_ns
    return changed_at + (0 if changed_at % _SECOND else 2 * _SECOND) >= moment


def require_ordinary_file(path: str) -> os.stat_result:
    found = status(path)
    if not (found and stat.S_ISREG(found.st_mode)) or path.startswith(_OF_A_PROCESS):
        raise CannotCache(CcReason.UNUSUAL_FILE, path)
    return found


def require_replaceable(path: str) -> None:
    """Raises CannotCache unless an output is absent or a plain, writable file.

    Compilers differ in what they do to a link or a read-only file, so that is left to them.
    """
    is_special = os.path.lexists(path) and not (
        stat.S_ISREG((found := os.lstat(path)).st_mode)
        and found.st_nlink <= 1
        and os.access(path, os.W_OK)
    )
    if is_special or path.startswith(_OF_A_PROCESS) or os.path.basename(path) == "-":
        raise CannotCache(CcReason.UNUSUAL_FILE, path)


def _remembered(derive: Callable[[str], _Derived]) -> Callable[[str, os.stat_result], _Derived]:
    known: dict[tuple[object, ...], _Derived] = {}

    def derive_once(path: str, found: os.stat_result) -> _Derived:
        if has_changed_since(found, now()):  # another change could still get the same stamp
            return derive(path)
        # Some file systems give all their files one number, so there the path counts.
        file = found.st_dev, found.st_ino if found.st_ino > 1 else path
        version = *file, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if (derived := known.get(version)) is None:
            if len(known) >= _MAX_FILES:
                known.clear()
            known[version] = derived = derive(path)
        return derived

    return derive_once


@_remembered
def digest_of(path: str) -> str:
    """Gives a file's SHA-256.

    `hashlib.file_digest` is slower for small files, and a unit has hundreds of them.
    """
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


@_remembered
def directives_in(path: str) -> Directives:
    with open(path, "rb", buffering=0) as file:
        return directives_of(file.read())
