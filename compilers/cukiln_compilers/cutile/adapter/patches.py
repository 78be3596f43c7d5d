"""Notices a cuda-tile that is edited on disk or changed in memory, and so unlike a worker's.

An edited copy keeps its version, so its files and its modules are compared with NVIDIA's wheels.
"""

import functools
import hashlib
import os
import sys
import time
from types import ModuleType
from typing import Any

from cuda.tile import _cext, _version

from cukiln_compilers.cutile.adapter.contents import NOT_REACHED, Contents
from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE, FOLDER, PACKAGE, compiler_lock
from cukiln_compilers.files import Memo, package_files, stamp_of
from cukiln_compilers.toolkit import is_run_replaced

DIGESTS_FILE = os.path.join(os.path.dirname(__file__), "wheel_digests.txt")
# A file system's clock may tick so slowly. An edit within the same tick keeps a file's stamp.
_SETTLING_NANOSECONDS = 2 * 10**9
# With one of these changed, the same bytecode may give another cubin.
_AFTER_THE_FRONTEND = (
    *(f"{COMPILE_MODULE}.{name}" for name in ("compile_cubin", "_tileiras_opt_level")),
    *(f"{COMPILE_MODULE}.{name}" for name in ("_CompilerBinary", "_find_compiler_bin")),
    f"{COMPILE_MODULE}.subprocess",
    *("the file _compile.py", f"a value in {COMPILE_MODULE}"),
)
_VERSION_PROBE = "_get_max_supported_bytecode_version"


def find_patches(memo: Memo | None = None) -> list[str]:
    """Names each thing that is not as NVIDIA made it."""
    patches = [f"the file {name}" for name in sorted(_files.edited(memo))]
    if is_run_replaced():
        patches.append(f"{COMPILE_MODULE}.subprocess.run")
    if _has_another_assembler():
        patches.append(f"{COMPILE_MODULE}._find_compiler_bin")
    return [*dict.fromkeys(patches + _modules.patches())]


def start_watching(memo: Memo | None = None) -> None:
    """Reads the files now. A module that has been imported stays edited if its file is put back."""
    _files.remembered = _files.edited(memo)


def is_file_edited(name: str) -> bool:
    """Says whether this file of cuda-tile differs now, or did when it may have been imported."""
    return name in _files.remembered or _differs(FOLDER + name)


def changes_assembly(patch: str) -> bool:
    return any(f"{patch}.".startswith(f"{place}.") for place in _AFTER_THE_FRONTEND)


def patched_bytecode_version(patches: list[str], temp_dir: str) -> str | None:
    """Gives the bytecode version that the program's own probe picks, if it has one."""
    if f"{COMPILE_MODULE}.{_VERSION_PROBE}" not in patches:
        return None
    module = sys.modules[COMPILE_MODULE]
    probe = getattr(module, _VERSION_PROBE)
    return str(probe(temp_dir, allow_dev=module.dev_features_enabled()).as_string())


def wheel_files() -> list[str]:
    """Lists all that Python may load. The extension module differs for each Python and CPU.

    A module that was installed without its source cannot be compared, so its missing file is named.
    """
    found = (path.removeprefix(FOLDER) for path in package_files(FOLDER))
    names = {name.removesuffix("c") for name in found if name.endswith((".py", ".pyc"))}
    names.add("_compile.py")  # a frozen program keeps all modules in an archive
    # Editors leave files such as `.#ops.py`, which no import can name.
    modules = (FOLDER + name for name in names if name[:-3].replace("/", "_").isidentifier())
    return sorted([*modules, FOLDER + "VERSION", _cext.__file__])


def digest_of(name: str, content: bytes) -> str:
    digest = hashlib.sha256(os.fsencode(name) + b"\0")
    digest.update(content)
    return digest.hexdigest()[:12]


def digest_of_contents(module: str, contents: Contents) -> str:
    return digest_of(module, ascii(contents.words).encode())


def reached_modules() -> dict[str, ModuleType]:
    """Gives cuda-tile's modules that are imported, and that the frontend can reach."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name.startswith(PACKAGE) and f"{name}.".startswith(f"{PACKAGE}.")
        if not name.startswith(NOT_REACHED)
    }


def _has_another_assembler() -> bool:
    """Says whether cuda-tile would run another assembler than its own search finds.

    cuda-tile keeps the one that it has found, in an object that a program can change.
    """
    find = getattr(sys.modules.get(COMPILE_MODULE), "_find_compiler_bin", None)
    if not (find and type(find).__module__ == "functools" and hasattr(find, "cache_info")):
        return False
    return bool(find.cache_info().currsize) and not _is_found_again(find, find().path)


@functools.cache
def _is_found_again(find: Any, path: str) -> bool:
    try:
        return bool(find.__wrapped__().path == path)
    except FileNotFoundError:
        return False


class _FileWatch:
    """Reads cuda-tile's files again only when one of their stamps has changed."""

    def __init__(self) -> None:
        self.remembered: frozenset[str] = frozenset()
        # The files, their stamps, and the names of those that were edited.
        self._latest: tuple[list[str], list[tuple[int, ...]], frozenset[str]] | None = None

    def edited(self, memo: Memo | None) -> frozenset[str]:
        """Names those that differ now, or that did when they may have been imported."""
        if (latest := self._latest) and [*map(stamp_of, latest[0])] == latest[1]:
            return latest[2] | self.remembered
        stamps = [*map(stamp_of, paths := wheel_files())]
        edited = _edited_among(paths, stamps, memo)
        if not latest:
            self.remembered = edited
        self._latest = paths, stamps, edited
        return edited | self.remembered


def _edited_among(
    paths: list[str], stamps: list[tuple[int, ...]], memo: Memo | None
) -> frozenset[str]:
    """Names the files that differ from NVIDIA's.

    The memo spares the reading if files with these very stamps were all found to be NVIDIA's.
    """
    settled = time.time_ns() - _SETTLING_NANOSECONDS
    described = ascii([paths, stamps, _KNOWN_TEXT]).encode()
    topic = "unedited cuda-tile", hashlib.sha256(described).hexdigest()
    if memo and memo.metadata(*topic) is True:
        return frozenset()
    edited = frozenset(path.removeprefix(FOLDER) for path in paths if _differs(path))
    is_settled = all(stamp and stamp[-1] < settled for stamp in stamps)
    if memo and not edited and is_settled and [*map(stamp_of, paths)] == stamps:
        memo.set_metadata(True, *topic)
    return edited


def _differs(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return digest_of(path.removeprefix(FOLDER), file.read()) not in _KNOWN
    except FileNotFoundError:  # it was left out, or pip is replacing it
        return True


class _ModuleWatch:
    """Looks through a module again only when it holds another object than it did."""

    def __init__(self) -> None:
        # Each module's contents, and the patches among them.
        self._looks: dict[str, tuple[Contents, list[str]]] = {}
        self._module_count = 0

    def patches(self) -> list[str]:
        count, looks = len(sys.modules), self._looks
        if count != self._module_count or not all(each.is_current() for each, _ in looks.values()):
            # `frontend` swaps some functions while it runs, perhaps in another thread.
            with compiler_lock():
                modules = reached_modules()
                # Another thread may be in the middle of importing one.
                self._looks = looks = {
                    name: self._look_at(name, module)
                    for name, module in modules.items()
                    if not _is_being_imported(module)
                }
                self._module_count = count if len(looks) == len(modules) else 0
        return [patch for _, patches in looks.values() for patch in patches]

    def _look_at(self, name: str, module: ModuleType) -> tuple[Contents, list[str]]:
        if (look := self._looks.get(name)) and look[0].is_current():
            return look
        contents = Contents(module)
        if contents.foreign or digest_of_contents(module.__name__, contents) in _KNOWN:
            return contents, contents.foreign
        return contents, [f"a value in {name}"]


def _is_being_imported(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)


def _digests_of(release: str) -> str:
    try:
        with open(DIGESTS_FILE, "rb") as file:
            return file.read().decode().partition(f"[{release}]")[2].partition("[")[0]
    except (FileNotFoundError, NotADirectoryError):  # in a frozen program, nothing can be compared
        return ""


_KNOWN_TEXT = _digests_of(_version.__version__)
_KNOWN = frozenset(_KNOWN_TEXT.split())
_files, _modules = _FileWatch(), _ModuleWatch()
