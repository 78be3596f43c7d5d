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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import Error
from cukiln_core.limits import MIB

_DESCRIPTION = "added.json"
_STAGING_PREFIX = ".staging-"
_UNUSABLE = (Error, OSError, ValueError)  # what looking at a damaged compiler may raise


class CannotAdd(Error):
    """A compiler cannot be added. Its text says why."""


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
        return sum(os.lstat(file).st_size for file in self._files())

    def mark_used(self) -> None:
        (self.root / _DESCRIPTION).touch()

    def fingerprint(self) -> str:
        """Hashes the stamps of all its files, even those that are no part of its identity."""
        files = [file for file in self._files() if not file.endswith(_DESCRIPTION)]
        return Toolkit("", sorted(files)).fingerprint()

    def is_whole(self) -> bool:
        """Says whether it still is the compiler that it is named after. It reads every file."""
        with contextlib.suppress(*_UNUSABLE):
            toolkit = COMPILERS[self.stage].find_in(str(self.root))
            can_run = all(os.access(file, os.X_OK) for file in self.root.glob("**/bin/ptxas*"))
            return can_run and _is_the_same(toolkit, self.identity)
        return False

    def remove_bytecode(self) -> None:
        for folder in [*self.root.glob("**/__pycache__")]:
            shutil.rmtree(folder, ignore_errors=True)

    def _files(self) -> list[str]:
        """Lists its files.

        It passes over what cannot be listed, so that a damaged one can still be evicted.
        """
        return [os.path.join(at, name) for at, _, names in os.walk(self.root) for name in names]


class ToolchainFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def all(self) -> list[Added]:
        return [*filter(None, map(_described, sorted(self._path.glob("[0-9a-f]" * 64))))]

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Gives an empty folder on the same disk. One process at a time has one."""
        self._path.mkdir(parents=True, exist_ok=True)
        with (self._path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for left in self._path.glob(f"{_STAGING_PREFIX}*"):  # by a process that was killed
                shutil.rmtree(left, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=self._path) as folder:
                yield Path(folder)

    def add(
        self,
        staging: Path,
        stage: str,
        root: Path,
        origin: str,
        max_bytes: int | None = None,
        check: Callable[[Compiler[Any], Toolkit], object] | None = None,
    ) -> str:
        """Copies a compiler's own files from a toolkit, and gives its identity.

        With `max_bytes` it is one on demand, and others of those are evicted to make room.
        `check` is given the copy, and may raise. A damaged one of that identity is replaced.
        """
        compiler, copy = COMPILERS[stage], staging / stage
        if not (toolkit := compiler.find_in(str(root := root.resolve()))):
            raise CannotAdd(f"{origin} has no {compiler.program}")
        files, identity = [*toolkit.files, *toolkit.headers()], toolkit.identity()
        earlier = _described(kept := self._path / identity)
        if max_bytes is not None and not earlier:
            self._make_room(staging, sum(map(os.path.getsize, files)), max_bytes)
        _copy(files, root, copy)
        copied = compiler.find_in(str(copy))
        if not (copied and _is_the_same(copied, identity)):
            raise CannotAdd(f"a copy of {origin} would not be the same {compiler.program}")
        if check:
            check(compiler, copied)
        compileall.compile_dir(copy, quiet=2)  # a worker's disk may be read-only
        is_on_demand = max_bytes is not None and (not earlier or earlier.is_on_demand)
        described = {"stage": stage, "origin": origin, "on_demand": is_on_demand}
        (copy / _DESCRIPTION).write_text(json.dumps(described))
        if earlier and earlier.is_whole():
            (copy / _DESCRIPTION).replace(kept / _DESCRIPTION)  # a worker may be running it
            return identity
        if os.path.lexists(kept):
            kept.rename(staging / identity)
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


def _described(root: Path) -> Added | None:
    """Describes an added compiler.

    Gives None if a later release added it, or if nothing can be told.
    """
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        file = root / _DESCRIPTION
        said, used = json.loads(file.read_bytes()), file.stat().st_mtime
        added = Added(root, said["stage"], str(said["origin"]), said["on_demand"], used)
        return added if added.stage in COMPILERS else None
    # The description is lost. It may have been added by hand, so it is not to be evicted.
    for stage, compiler in COMPILERS.items():
        with contextlib.suppress(*_UNUSABLE):
            if compiler.packages and compiler.find_in(str(root)):
                return Added(root, stage, f"unknown, since its {_DESCRIPTION} is damaged", False, 0)
    return None


def _copy(files: list[str], root: Path, copy: Path) -> None:
    for file in map(Path, files):
        if not file.is_relative_to(root):
            raise CannotAdd(f"it uses {file}, which is outside {root}")
        (target := copy / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)


def _is_the_same(toolkit: Toolkit | None, identity: str) -> bool:
    return bool(toolkit and toolkit.identity() == identity)
