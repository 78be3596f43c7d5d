"""A folder of files by name, bounded in size and shared by processes without a daemon.

    files/ab/abcd…   one file for each name, put in place by rename; its mtime is its last use
    size             the bytes written since the last count, so that a write need not scan
    locks/abc        lets one process compile a key while the others wait
    imported/abcd…   what a bundle brought: outside the bound, and never evicted

Every method may raise OSError.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

# Evicting to well under the limit makes scans rare.
_KEPT_SHARE = 0.8
_POLL_SECONDS = 0.01
_SIZE_LOCK_SECONDS = 2.0


class Disk:
    def __init__(self, folder: str, most_bytes: int) -> None:
        self.folder = folder
        self.imported = os.path.join(folder, "imported")
        self._most_bytes = most_bytes

    def read(self, name: str) -> bytes | None:
        try:
            with open(self._path(name), "rb") as file:
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    os.utime(file.fileno())
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        if len(content) > self._most_bytes * _KEPT_SHARE:
            return
        path = self._path(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with self._locked("size", _SIZE_LOCK_SECONDS) as ledger:
            if ledger is None:
                return
            # Counted before it is written, so that a crash can only make the count too high.
            self._make_room(ledger, len(content))
            write_whole(path, content)

    def has_imports(self) -> bool:
        return os.path.isdir(self.imported)

    def read_imported(self, name: str) -> bytes:
        """Empty if it cannot be read."""
        with contextlib.suppress(OSError), open(os.path.join(self.imported, name), "rb") as file:
            return file.read()
        return b""

    def remove(self, name: str) -> None:
        # Looked for first, since a read-only mount refuses even to remove what is not there.
        if os.path.exists(path := self._path(name)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def names_of(self, magic: bytes) -> Iterator[str]:
        """The files that begin with `magic`."""
        for _, _, names in os.walk(os.path.join(self.folder, "files")):
            for name in (name for name in names if "." not in name):  # else still being written
                with contextlib.suppress(FileNotFoundError), open(self._path(name), "rb") as file:
                    if file.read(len(magic)) == magic:
                        yield name

    def turn(self, name: str, patience: float) -> contextlib.AbstractContextManager[object]:
        """Waits for other holders of `name`, but goes ahead after `patience` seconds."""
        return self._locked(f"locks/{name[:3]}", patience)

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, "files", name[:2], name)

    def _make_room(self, ledger: int, wanted: int) -> None:
        recorded = os.pread(ledger, 32, 0).strip()
        if recorded.isdigit() and int(recorded) + wanted <= self._most_bytes:
            used = int(recorded)
        else:
            used = self._evict(int(self._most_bytes * _KEPT_SHARE) - wanted)
        os.pwrite(ledger, b"%-32d" % (used + wanted), 0)

    def _evict(self, most_bytes: int) -> int:
        files = []
        for folder, _, names in os.walk(os.path.join(self.folder, "files")):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found = os.stat(path)
                    files.append((found.st_mtime_ns, found.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= most_bytes:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used

    @contextlib.contextmanager
    def _locked(self, name: str, patience: float) -> Iterator[int | None]:
        """Gives None if the holder outlasts `patience`: it may be stopped in a debugger."""
        path = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            yield descriptor if _acquire(descriptor, time.monotonic() + patience) else None
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
            os.close(descriptor)


def write_whole(path: str, content: bytes) -> None:
    unfinished = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(unfinished, "xb") as file:
            file.write(content)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)


def _acquire(descriptor: int, deadline: float) -> bool:
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        else:
            return True
    return False
