"""Writes a file that the user has named."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable

from cukiln_core.errors import ConfigurationError


def write_output(path: str, pieces: Iterable[bytes]) -> None:
    """Replaces a plain file whole or not at all, and writes through anything else."""
    try:
        if _is_replaceable(path):
            _replace(path, pieces)
        else:
            with open(path, "wb") as file:
                file.writelines(pieces)
    except OSError as error:
        raise ConfigurationError(f"cannot write {path}: {error.strerror}") from error


def is_standard_output(path: str) -> bool:
    return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(1))


def _is_replaceable(path: str) -> bool:
    """Says whether a rename may replace it, as none may a pipe, a device, a link or a mount."""
    if not os.path.lexists(path):
        return True
    found, folder = os.lstat(path), os.stat(os.path.dirname(path) or ".")
    return stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_dev == folder.st_dev


def _replace(path: str, pieces: Iterable[bytes]) -> None:
    unfinished = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(unfinished, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, unfinished)
            file.writelines(pieces)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)
