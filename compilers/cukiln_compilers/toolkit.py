"""An installed compiler, named by the content of every file that takes part in a run."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cukiln_compilers.files import files_below, is_folder, stamp_of
from cukiln_compilers.variables import TOOLKIT_ROOTS

WHEEL_ROOT = "nvidia/cu13"  # where NVIDIA's wheels put a toolkit, below site-packages
# Files are hashed in pieces, so that every core can help. Each read waits for the interpreter.
_PIECE_BYTES, _READ_BYTES = 16 << 20, 1 << 21
# These libraries replace `subprocess.run` with one that does the same.
_EVENT_LOOPS = ("gevent", "eventlet")


class Toolkit(NamedTuple):
    """One installed compiler, of any kind."""

    program: str  # the path of what is run or loaded
    files: list[str]  # all whose content can change an output; their hash is its identity
    cuda_home: str | None = None  # set when the companions are not beside the program
    header_folder: str | None = None  # all that is below it counts too
    picker: str | None = None  # a program among the files that picks what to run only when it runs

    def fingerprint(self) -> str:
        """Hashes the files' metadata, which changes whenever a file does, and costs no read."""
        stats = [(path, *stamp_of(path)) for path in (*self.files, *self.headers())]
        return hashlib.sha256(repr(stats).encode()).hexdigest()

    def identity(self, map_: Callable[..., Iterable[bytes]] = map) -> str:
        """Hashes the files' content, which names the compiler.

        It may read 200 MB, so remember it by `fingerprint`, and pass a `map_` that uses threads.
        It is in every key, and remembered across releases, so the method must never change.
        """
        digest = hashlib.sha256(b"".join(map_(digest_of_piece, self.pieces())))
        for path in self.headers():
            digest.update(os.fsencode(os.path.relpath(path, self.header_folder)) + _digest(path))
        return digest.hexdigest()

    def pieces(self) -> list[tuple[str, int]]:
        sizes = zip(self.files, map(os.path.getsize, self.files), strict=True)
        return [(path, start) for path, size in sizes for start in range(0, size + 1, _PIECE_BYTES)]

    def environment(self) -> dict[str, str]:
        """Gives our environment, less the token and what leads tileiras outside its identity."""
        dropped = ("CUKILN_TOKEN", *(() if self.picker else TOOLKIT_ROOTS))
        kept = {name: text for name, text in os.environ.items() if name not in dropped}
        return kept | ({"CUDA_HOME": self.cuda_home} if self.cuda_home else {})

    def headers(self) -> list[str]:
        folder = self.header_folder
        return sorted(files_below(folder)) if folder and is_folder(folder) else []


def is_run_replaced() -> bool:
    """Says whether the program has replaced `subprocess.run`, by which assemblers are started."""
    if not (run := getattr(sys.modules.get("subprocess"), "run", None)):
        return False
    home = getattr(run, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in ("subprocess", *_EVENT_LOOPS)


def digest_of_piece(piece: tuple[str, int]) -> bytes:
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
