"""The folder of added compilers, which the workers and commands of one machine share.

    IDENTITY/bin/tileiras, ...   the compiler's files, laid out as in a CUDA toolkit or a wheel
    IDENTITY/added.json          where it came from; its mtime is its last use

Each is put in place, and taken away, by a rename. Every method may raise OSError.
"""

import compileall
import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cukiln_compilers.files import files_below
from cukiln_compilers.registry import COMPILERS
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import Error
from cukiln_core.limits import MIB

_DESCRIPTION = "added.json"
_STAGING_PREFIX = ".staging-"


class CannotAdd(Error):
    """Its text says why."""


class Added(NamedTuple):
    root: Path
    stage: str
    origin: str  # the packages, or the folder that it was copied from
    is_on_demand: bool  # if so, it may be evicted
    last_used: float

    @property
    def identity(self) -> str:
        return self.root.name

    def size(self) -> int:
        return sum(map(os.path.getsize, files_below(str(self.root))))

    def mark_used(self) -> None:
        os.utime(self.root / _DESCRIPTION)


class ToolchainFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def all(self) -> list[Added]:
        found = []
        for file in sorted(self._path.glob(f"[0-9a-f]*/{_DESCRIPTION}")):
            with contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError):
                said, used = json.loads(file.read_bytes()), file.stat().st_mtime
                if said["stage"] in COMPILERS:  # else a later release has added it
                    found.append(
                        Added(file.parent, said["stage"], said["origin"], said["on_demand"], used)
                    )
        return found

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the same disk. One process at a time has one."""
        self._path.mkdir(parents=True, exist_ok=True)
        with (self._path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for left in self._path.glob(f"{_STAGING_PREFIX}*"):  # by a process that was killed
                shutil.rmtree(left, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=self._path) as folder:
                yield Path(folder)

    def add(
        self, staging: Path, stage: str, root: Path, origin: str, max_bytes: int | None = None
    ) -> str:
        """Copies a compiler's own files from a toolkit, and gives its identity.

        With `max_bytes` it is one on demand, and others of those are evicted to make room.
        """
        compiler, copy = COMPILERS[stage], staging / stage
        if not (toolkit := compiler.find_in(str(root := root.resolve()))):
            raise CannotAdd(f"{origin} has no {compiler.program}")
        files = [*toolkit.files, *toolkit.headers()]
        if max_bytes is not None:
            self._make_room(staging, sum(map(os.path.getsize, files)), max_bytes)
        _copy(files, root, copy)
        identity = toolkit.identity()
        if not _is_the_same(compiler.find_in(str(copy)), identity):
            raise CannotAdd(f"a copy of {origin} would not be the same {compiler.program}")
        compileall.compile_dir(copy, quiet=2)  # a worker's disk may be read-only
        described = {"stage": stage, "origin": origin, "on_demand": max_bytes is not None}
        (copy / _DESCRIPTION).write_text(json.dumps(described))
        if (kept := self._path / identity).exists():
            (copy / _DESCRIPTION).replace(kept / _DESCRIPTION)  # a worker may be running it
        else:
            copy.rename(kept)
        return identity

    def remove(self, staging: Path, added: Added) -> None:
        added.root.rename(staging / added.identity)

    def _make_room(self, staging: Path, wanted: int, max_bytes: int) -> None:
        if wanted > max_bytes:
            raise CannotAdd(
                f"it takes {wanted // MIB} MB, and --toolchain-mb is {max_bytes // MIB}"
            )
        newest_first = sorted(self.all(), key=lambda added: -added.last_used)
        for added in (added for added in newest_first if added.is_on_demand):
            if (wanted := wanted + added.size()) > max_bytes:
                self.remove(staging, added)


def _copy(files: list[str], root: Path, copy: Path) -> None:
    for file in map(Path, files):
        if not file.is_relative_to(root):
            raise CannotAdd(f"it uses {file}, which is outside {root}")
        (target := copy / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)


def _is_the_same(toolkit: Toolkit | None, identity: str) -> bool:
    return bool(toolkit and toolkit.identity() == identity)
