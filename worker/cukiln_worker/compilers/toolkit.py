"""Finds the assembler, and names it by the content of every file that takes part in a run."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cukiln_core.errors import ConfigurationError
from cukiln_core.toolchains import version_numbers
from cukiln_worker.compilers.files import absolute, files_below, is_folder, is_program, status
from cukiln_worker.compilers.variables import TOOLKIT_ROOTS

PATH_VARIABLE = "CUTILE_TILEIRAS_PATH"
# What tileiras loads or starts, below the root of its toolkit. It takes the first libnvvm found.
_COMPANIONS = (
    ["bin/ptxas"],
    ["nvvm/lib64/libnvvm.so", "lib/libnvvm.so.4", "lib64/libnvvm.so.4"],
    ["nvvm/libdevice/libdevice.10.bc"],
)
_PIP_NAMES = ("cuda_tileiras", "cuda_nvcc", "nvvm")
_PIP_PREFIXES = tuple(f"nvidia_{name}-" for name in _PIP_NAMES)
_SCRIPT_PATH = r"""'(/[^']+)'|"(/[^"]+)"|(?<![\w}])(/[^\s'";|&<>()]+)"""
_DROP_IN_MARKS = ("cukiln._drop_in", "cukiln-tileiras")
_LONGEST_WRAPPER = 1 << 20
# Files are hashed in pieces, so that every core can help.
_PIECE_BYTES, _READ_BYTES = 16 << 20, 1 << 18


class Toolkit(NamedTuple):
    program: str
    files: list[str]
    cuda_home: str | None  # set when the companions are not beside the program
    header_folder: str | None = None  # all that is below it counts too

    def stamp(self) -> str:
        """Changes whenever a file does, and costs no read. ctime cannot be set back."""
        stats = [(path, *_stat(path)) for path in (*self.files, *self.headers())]
        return hashlib.sha256(repr(stats).encode()).hexdigest()

    def identity(self, map_: Callable[..., Iterable[bytes]] = map) -> str:
        """Reads about 200 MB: remember it by `stamp`, and pass a `map_` that uses threads.

        It is in every key, and remembered across releases, so the method must never change.
        """
        pieces = [
            (path, start)
            for path in self.files
            for start in range(0, os.path.getsize(path) + 1, _PIECE_BYTES)
        ]
        digest = hashlib.sha256(b"".join(map_(_digest_of_piece, pieces)))
        for path in self.headers():
            digest.update(os.fsencode(os.path.relpath(path, self.header_folder)) + _digest(path))
        return digest.hexdigest()

    def environment(self) -> dict[str, str]:
        """Ours, less the token and what would lead tileiras to companions outside its identity."""
        dropped = (*TOOLKIT_ROOTS, "CUKILN_TOKEN")
        kept = {name: text for name, text in os.environ.items() if name not in dropped}
        return kept | ({"CUDA_HOME": self.cuda_home} if self.cuda_home else {})

    def headers(self) -> list[str]:
        folder = self.header_folder
        return sorted(files_below(folder)) if folder and is_folder(folder) else []


def find_toolkit() -> Toolkit | None:
    """The assembler that CUTILE_TILEIRAS_PATH names, or else the one that cuda-tile would run.

    Our own drop-in is passed over, wherever it is met.
    """
    named = os.environ.get(PATH_VARIABLE, "").strip()
    if named and not is_program(named):
        raise ConfigurationError(f"{PATH_VARIABLE} names {named!r}, which is not a program")
    if not named or is_drop_in(named):
        return _stock_toolkit()
    return _toolkit_at(absolute(named), None, behind_wrapper=_stock_toolkit())


def is_drop_in(program: str) -> bool:
    """Whether it is `cukiln-tileiras` under any name, or a script that leads to it."""
    files: list[str] = []
    if status(program):
        _collect(program, None, files)
    return any(mark in (_script_of(path) or "") for path in files for mark in _DROP_IN_MARKS)


def _stock_toolkit() -> Toolkit | None:
    # cuda-tile hides the other roots from an assembler that it found without their help.
    cuda_root = os.environ.get("CUDA_ROOT")
    if program := _pip_program():
        return _toolkit_at(program, cuda_root)
    cuda_home = os.environ.get("CUDA_HOME")
    folders = [*os.get_exec_path(), *([os.path.join(cuda_home, "bin")] if cuda_home else [])]
    if program := _first_real(os.path.join(folder, "tileiras") for folder in folders):
        root = next(filter(None, map(os.environ.get, TOOLKIT_ROOTS)), None)
        return _toolkit_at(absolute(program), root)
    program = _first_real(_system_programs())
    return _toolkit_at(program, cuda_root) if program else None


def _first_real(programs: Iterable[str]) -> str | None:
    return next((path for path in programs if is_program(path) and not is_drop_in(path)), None)


def _pip_program() -> str | None:
    """cuda-tile takes pip's assembler only if its three packages are of one release."""
    for folder in sys.path:
        program = absolute(os.path.join(folder, "nvidia/cu13/bin/tileiras"))
        if _first_real([program]):
            return program if _are_one_release(folder) else None
    return None


def _are_one_release(folder: str) -> bool:
    # The folder's listing nearly always settles it, and importlib.metadata costs ten cache hits.
    listed = (name for name in os.listdir(folder or ".") if name.startswith(_PIP_PREFIXES))
    versions = [name.split("-")[1] for name in listed if name.endswith(".dist-info")]
    if len(versions) != 3:
        from importlib import metadata

        try:
            versions = [metadata.version(f"nvidia-{name}") for name in _PIP_NAMES]
        except metadata.PackageNotFoundError:
            return False
    return len({tuple(version.split(".")[:2]) for version in versions}) == 1


def _system_programs() -> Iterator[str]:
    import glob

    yield "/usr/local/cuda/bin/tileiras"
    yield from sorted(glob.glob("/usr/local/cuda-*/bin/tileiras"), key=version_numbers)[::-1]


def _toolkit_at(
    program: str, cuda_home: str | None, behind_wrapper: Toolkit | None = None
) -> Toolkit:
    if not (cuda_home and is_program(os.path.join(cuda_home, "bin/ptxas"))):
        cuda_home = None
    files: list[str] = []
    _collect(program, cuda_home, files)
    if behind_wrapper and len(files) == 1:
        # A wrapper that names no program must be finding the usual one by other means.
        files += behind_wrapper.files
    return Toolkit(program, list(dict.fromkeys(files)), cuda_home)


def _collect(program: str, cuda_home: str | None, files: list[str]) -> None:
    program = os.path.realpath(absolute(program), strict=True)
    if program in files:
        return
    files.append(program)
    if (script := _script_of(program)) is not None:
        for quoted in re.findall(_SCRIPT_PATH, script.partition("\n")[2]):
            if is_program(path := "".join(quoted)):
                _collect(path, cuda_home, files)
    elif os.path.basename(program).startswith("tileiras"):
        root = cuda_home or os.path.dirname(os.path.dirname(program))
        for places in _COMPANIONS:
            files += [path for p in places if status(path := os.path.join(root, p))][:1]


def _script_of(program: str) -> str | None:
    with open(program, "rb") as file:
        return os.fsdecode(file.read(_LONGEST_WRAPPER)) if file.read(2) == b"#!" else None


def _stat(path: str) -> tuple[int, ...]:
    if not (found := status(path)):
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _digest_of_piece(piece: tuple[str, int]) -> bytes:
    path, start = piece
    digest, buffer = hashlib.sha256(b"%d\n" % start), memoryview(bytearray(_READ_BYTES))
    with open(path, "rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.digest()


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
