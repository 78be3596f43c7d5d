"""The names that debug info gives to source files, chosen so that checkouts share cubins."""

import os
from pathlib import PurePath

from cukiln_compilers.files import absolute, status
from cukiln_core.setting_formats import PathMap

_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_PROJECT_MARKERS = (".git", "pyproject.toml")


class FileNames:
    """Names the files of one compile. No two get the same name, and each keeps its base name."""

    def __init__(self, path_map: PathMap) -> None:
        self._path_map = path_map
        self._names: dict[str, str] = {}

    def name(self, path: str) -> str:
        if path not in self._names:
            name = self._remap(path)
            # The real path costs sharing between checkouts, but a debugger cannot mistake it.
            self._names[path] = _normalized(path) if name in self._names.values() else name
        return self._names[path]

    @property
    def real_paths(self) -> dict[str, str]:
        return {name: path for path, name in self._names.items()}

    def _remap(self, path: str) -> str:
        if not self._path_map.enabled or path.startswith("<"):
            return path
        file = _normalized(path)
        for source, replacement in self._path_map.pairs:
            if PurePath(file).parent.is_relative_to(source):
                return str(replacement / PurePath(file).relative_to(source))
        return os.path.relpath(file, root_of(file))


def _normalized(path: str) -> str:
    return os.path.normpath(absolute(path))


def root_of(file: str) -> str:
    """`file` is absolute and normalized."""
    folders = [os.path.dirname(file)]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    for folder in folders:
        if os.path.basename(folder) in _INSTALL_FOLDERS:
            return folder
    for folder in folders:
        if any(status(f"{folder}/{marker}") for marker in _PROJECT_MARKERS):
            return folder
    return folders[0]
