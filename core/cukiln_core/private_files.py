"""Keeps what cuKiln stores from the machine's other users."""

import contextlib
import os
import stat

OTHERS = 0o077


def make_private(path: str | os.PathLike[str]) -> None:
    """Takes a path's rights from all but its owner.

    Leaves alone what is missing or is another user's, and a file system that has no modes.
    """
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if found.st_uid == os.geteuid() and found.st_mode & OTHERS:
            os.chmod(path, stat.S_IMODE(found.st_mode) & ~OTHERS)
