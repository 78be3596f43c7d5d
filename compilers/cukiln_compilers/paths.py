"""The names that debug info gives to source files, chosen so that every copy shares its cubins."""

import functools
import os
import re
from pathlib import PurePath

from cukiln_compilers.files import absolute, status
from cukiln_core.setting_formats import PathMap

_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_PROJECT_MARKERS = (".git", "pyproject.toml")
# IPython's name holds the number of the execution, and a hash of the cell's text.
_EXECUTION_NUMBER = r"(?<=^<ipython-input-)\d+-"
# Jupyter has a folder for each process, and Inductor names each file by its content.
_IN_A_TEMPORARY_FOLDER = r"/ipykernel_\d+/[^/]+$|/([a-z2-7]{2})/c\1[a-z2-7]{49}\.py$"


class FileNames:
    """Names the files of one compile. No two get the same name.

    A stored entry may be under a second key, whose file names are relative to the project's root.
    Those are its project names.
    """

    def __init__(self, path_map: PathMap) -> None:
        self._path_map = path_map
        self._names: dict[str, str] = {}
        self._project_names: dict[str, str] = {}

    def name(self, path: str) -> str:
        if path not in self._names:
            for names, name in zip(
                (self._names, self._project_names), self._remap(path), strict=True
            ):
                # The real path costs sharing between checkouts, but a debugger cannot mistake it.
                names[path] = _normalized(path) if name in names.values() else name
        return self._names[path]

    def project_name(self, path: str) -> str:
        self.name(path)
        return self._project_names[path]

    @property
    def has_project_names(self) -> bool:
        return self._names != self._project_names

    @property
    def real_paths(self) -> dict[str, str]:
        return {name: path for path, name in (*self._project_names.items(), *self._names.items())}

    def _remap(self, path: str) -> tuple[str, str]:
        if not self._path_map.enabled:
            return path, path
        if path.startswith("<"):
            return re.sub(_EXECUTION_NUMBER, "", path), path
        file = _normalized(path)
        for source, replacement in self._path_map.pairs:
            if PurePath(file).parent.is_relative_to(source):
                return (name := str(replacement / PurePath(file).relative_to(source))), name
        return _relative_names(file)


@functools.lru_cache(maxsize=256)  # an old name is as good as a new one, since the key holds it
def _relative_names(file: str) -> tuple[str, str]:
    package, project = package_root(file), project_root(file)
    return file.removeprefix(package).lstrip("/"), file.removeprefix(project).lstrip("/")


def package_root(file: str) -> str:
    """Gives the folder that holds the file's top-level package.

    `file` is absolute and normalized.
    """
    folders, project = _folders_above(file), marked_folder(file)
    if _is_in_a_temporary_folder(file):
        return folders[0]
    if (
        project
        and os.path.basename(project) not in _INSTALL_FOLDERS
        and f"{project}/src" in folders
    ):
        project = f"{project}/src"
    inside = folders[: folders.index(project)] if project else folders[:-1]
    packages = (folder for folder in reversed(inside) if status(f"{folder}/__init__.py"))
    return os.path.dirname(top) if (top := next(packages, None)) else project or folders[0]


def project_root(file: str) -> str:
    return marked_folder(file) or os.path.dirname(file)


def is_under_a_debugger() -> bool:
    """Says whether a gdb is tracing this process.

    gdb searches only its own folder for a relative name, which would miss `src`.
    """
    try:
        with open("/proc/self/status", "rb", buffering=0) as ours:
            tracer = ours.read(4096).partition(b"\nTracerPid:")[2].partition(b"\n")[0].strip()
        if tracer in (b"", b"0"):
            return False
        with open(b"/proc/%s/comm" % tracer, "rb") as name:
            return b"gdb" in name.read()
    except (FileNotFoundError, PermissionError):
        return False


def _is_in_a_temporary_folder(file: str) -> bool:
    # Most paths fail the first test, which spares a hit the compiling of the pattern.
    may_be = "/ipykernel_" in file or len(os.path.basename(os.path.dirname(file))) == 2
    return may_be and bool(re.search(_IN_A_TEMPORARY_FOLDER, file))


def marked_folder(file: str) -> str | None:
    """Gives the site-packages or the project's root that the file is in."""
    folders = _folders_above(file)
    for folder in folders:
        if os.path.basename(folder) in _INSTALL_FOLDERS:
            return folder
    for folder in folders:
        if any(status(f"{folder}/{marker}") for marker in _PROJECT_MARKERS):
            return folder
    return None


def _folders_above(file: str) -> list[str]:
    """Lists the folders above a file, the nearest first."""
    folders = [os.path.dirname(file)]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    return folders


def _normalized(path: str) -> str:
    return os.path.normpath(absolute(path))
