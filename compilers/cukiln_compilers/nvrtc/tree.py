"""The copy of the user's files that travels, and the proof that NVRTC finds the same in it."""

import os
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import NamedTuple

from cukiln_compilers.nvrtc import NvrtcReason
from cukiln_core.errors import CannotCache

# NVRTC searches the folder that it runs in. That is empty, and so are the folders above it, as far
# up as any `..` in a shared request can reach.
WORKING_FOLDER = "/".join(["empty"] * 16)
# Inside the working folder. Debug info and `__FILE__` show this name.
TREE_FOLDER = ".include"


_Parts = tuple[str, ...]
_WORKING: _Parts = tuple(WORKING_FOLDER.split("/"))


def cannot_travel(detail: str) -> CannotCache:
    """Gives the obstacle for files whose copy may not act as the real folders do."""
    return CannotCache(NvrtcReason.OWN_FILES, detail)


class Probe(NamedTuple):
    """One lookup of a file.

    NVRTC may look for `name` in `folder`. Locations are absolute, and hold no `..`.
    """

    folder: str | None  # None for the working folder
    name: str
    found: str | None  # the location of the file that the real folders have there


class Tree:
    """The layout of the copy.

    Its names keep every `..` working, and do not say where the project is checked out.
    """

    def __init__(
        self, folders: list[str], files: Iterable[str], root_of: Callable[[str], str]
    ) -> None:
        roots = [PurePath(root_of(os.path.join(folder, "_"))) for folder in folders]
        roots = [root for root in dict.fromkeys(roots) if not any(r in root.parents for r in roots)]
        files = list(files)
        if not all(any(root in PurePath(file).parents for root in roots) for file in files):
            roots = [PurePath(os.path.commonpath([*roots, *files]))]
        self._roots = roots
        self._parts: dict[str | None, _Parts] = {None: _WORKING}
        self._files = {self._parts_of(file): file for file in files}
        filled = [*map(self._parts_of, folders), *(parts[:-1] for parts in self._files), _WORKING]
        self._folders = {parts[:end] for parts in filled for end in range(len(parts) + 1)}
        if clash := self._folders & self._files.keys():
            raise cannot_travel(f"links make {self._files[clash.pop()]} both a file and a folder")

    def name_of(self, location: str) -> str:
        path = PurePath(location)
        number, root = next((n, r) for n, r in enumerate(self._roots) if path.is_relative_to(r))
        return str(str(number) / path.relative_to(root))

    def require_same_result(self, probe: Probe) -> None:
        if self._open(probe) != probe.found:
            where = probe.folder or "the source"
            raise cannot_travel(f"{probe.name} in {where} is not the same file in a copy")

    def _open(self, probe: Probe) -> str | None:
        """Follows the path step by step, as the system does."""
        at = self._parts_of(probe.folder)
        for step in probe.name.split("/"):
            if at not in self._folders:
                return None
            if step == "..":
                if not at:
                    raise cannot_travel(f"{probe.name} leads too far up")
                at = at[:-1]
            elif step not in ("", "."):
                at += (step,)
        return self._files.get(at)

    def _parts_of(self, location: str | None) -> _Parts:
        if location not in self._parts:
            assert location
            self._parts[location] = (*_WORKING, TREE_FOLDER, *self.name_of(location).split("/"))
        return self._parts[location]
