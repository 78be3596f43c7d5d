"""Compares the installed cuda-tile with NVIDIA's wheels, since an edited copy keeps its version."""

import hashlib
import os

import cuda.tile as ct
from cuda.tile import _cext, _version

from cukiln_compilers.cutile.adapter.wheel_digests import DIGESTS
from cukiln_compilers.files import package_files
from cukiln_compilers.toolkit import stamp_of

FOLDER = os.path.dirname(ct.__file__) + os.sep

_KNOWN = frozenset(DIGESTS.get(_version.__version__, "").split())


def digest_of(name: str, content: bytes) -> str:
    digest = hashlib.sha256(os.fsencode(name) + b"\0")
    digest.update(content)
    return digest.hexdigest()[:12]


def is_nvidias(digest: str) -> bool:
    return digest in _KNOWN


def files() -> list[str]:
    """All that Python may load. The extension module differs for each Python and CPU.

    A module that was installed without its source cannot be compared, so its missing file is named.
    """
    found = (path.removeprefix(FOLDER) for path in package_files(FOLDER))
    names = {name.removesuffix("c") for name in found if name.endswith((".py", ".pyc"))}
    names.add("_compile.py")  # a frozen program keeps all modules in an archive
    # Editors leave files such as `.#ops.py`, which no import can name.
    modules = (FOLDER + name for name in names if name[:-3].replace("/", "_").isidentifier())
    return sorted([*modules, FOLDER + "VERSION", _cext.__file__])


def edited_files() -> frozenset[str]:
    """The names of those that differ now, or that did when they may have been imported."""
    return _watch.edited_now() | _watch.remembered


def remember_edits() -> None:
    """A module that has just been imported stays edited, even if its file is put back."""
    _watch.remembered = edited_files()


class _Watch:
    def __init__(self) -> None:
        self.remembered: frozenset[str] = frozenset()
        # The files, their stamps, and the names of those that were edited.
        self._latest: tuple[list[str], list[tuple[int, ...]], frozenset[str]] | None = None

    def edited_now(self) -> frozenset[str]:
        if (latest := self._latest) and [*map(stamp_of, latest[0])] == latest[1]:
            return latest[2]
        stamps = [*map(stamp_of, paths := files())]
        edited = frozenset(path.removeprefix(FOLDER) for path in paths if _is_edited(path))
        if not latest:
            self.remembered = edited
        self._latest = paths, stamps, edited
        return edited


def _is_edited(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return not is_nvidias(digest_of(path.removeprefix(FOLDER), file.read()))
    except FileNotFoundError:  # it was left out, or pip is replacing it
        return True


_watch = _Watch()
