"""Compares the installed cuda-tile with NVIDIA's wheels, since an edited copy keeps its version."""

import hashlib
import os
from pathlib import Path

import cuda.tile as ct
from cuda.tile import _cext, _version

from cukiln_compilers.cutile.adapter.wheel_digests import DIGESTS
from cukiln_compilers.files import files_below
from cukiln_compilers.toolkit import Toolkit

FOLDER = os.path.dirname(ct.__file__) + os.sep

_KNOWN = frozenset(DIGESTS.get(_version.__version__, "").split())


def digest_of(name: str, content: bytes) -> str:
    digest = hashlib.sha256(os.fsencode(name) + b"\0")
    digest.update(content)
    return digest.hexdigest()[:12]


def is_nvidias(digest: str) -> bool:
    return digest in _KNOWN


def files() -> list[str]:
    """All that Python may load. The extension module differs for each Python and CPU."""
    names = (path.removeprefix(FOLDER) for path in files_below(FOLDER) if path.endswith(".py"))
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
        self._latest = Toolkit(FOLDER, [], None), "", self.remembered

    def edited_now(self) -> frozenset[str]:
        toolkit, earlier, edited = self._latest
        if toolkit.fingerprint() != earlier:
            toolkit = Toolkit(FOLDER, files(), None)
            fingerprint = toolkit.fingerprint()
            edited = frozenset(p.removeprefix(FOLDER) for p in toolkit.files if _is_edited(p))
            if not earlier:
                self.remembered = edited
            self._latest = toolkit, fingerprint, edited
        return edited


def _is_edited(path: str) -> bool:
    try:
        return not is_nvidias(digest_of(path.removeprefix(FOLDER), Path(path).read_bytes()))
    except FileNotFoundError:  # pip is replacing it
        return True


_watch = _Watch()
