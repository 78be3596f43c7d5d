"""A folder of files by name, bounded in size and shared by processes without a daemon.

    files/ab/abcd…   one file for each name, put in place by rename; its mtime is its last use
    size             the bytes written since the last count, so that a write need not scan
    locks/abc        lets one process compile a key while the others wait
    imported/abcd…   what a bundle brought: outside the bound, and never evicted

Every method may raise OSError.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator

from cukiln_compilers.files import is_folder, status, write_whole
from cukiln_core import log

# Evicting to well under the limit makes scans rare.
_KEPT_SHARE = 0.8
_POLL_SECONDS = 0.01
_SIZE_LOCK_SECONDS = 1.0
# What file systems without locks say, as Lustre may.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

# Takes a lock, waiting up to so many seconds. False if another process still holds it.
Acquire = Callable[[float], bool]


class Disk:
    def __init__(self, folder: str, max_bytes: int, is_private: bool = False) -> None:
        """If it `is_private`, other users cannot read what `write` stores."""
        self._is_private = is_private
        self.folder = folder
        self.imported = os.path.join(folder, "imported")
        self._max_bytes = max_bytes
        self.is_lock_stuck = False  # whether the latest write went ahead without the lock

    def read(self, name: str) -> bytes | None:
        try:
            with open(self._path(name), "rb") as file:
                with log.swallowing("marking an entry as used"):  # a read-only cache still serves
                    os.utime(file.fileno())
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        if len(content) > self._max_bytes * _KEPT_SHARE:
            return
        path = self._path(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if self._is_private:
            from cukiln_core.private_files import make_private

            make_private(os.path.join(self.folder, "files"))
        with self._lock_file("size") as size_file:
            # Its holder may be stopped in a debugger. Without the lock only the count can suffer.
            self.is_lock_stuck = not _acquire(
                size_file, 0 if self.is_lock_stuck else _SIZE_LOCK_SECONDS
            )
            # Counted before it is written, so that a crash can only make the count too high.
            self._make_room(size_file, len(content))
            write_whole(path, content)

    def has_imports(self) -> bool:
        return is_folder(self.imported)

    def read_imported(self, name: str) -> bytes:
        """Gives a file that a bundle has brought, or no bytes if there is none."""
        with contextlib.suppress(FileNotFoundError), open(f"{self.imported}/{name}", "rb") as file:
            return file.read()
        return b""

    def remove(self, name: str) -> None:
        # Looked for first, since a read-only mount refuses even to remove what is not there.
        if status(path := self._path(name)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def names(self, part: str = "files") -> Iterator[str]:
        for _, _, names in os.walk(os.path.join(self.folder, part)):
            yield from (name for name in names if "." not in name)  # else still being written

    def names_of(self, *magics: bytes) -> Iterator[str]:
        """Gives the files that begin with one of these."""
        for name in self.names():
            with contextlib.suppress(FileNotFoundError), open(self._path(name), "rb") as file:
                if file.read(max(map(len, magics))).startswith(magics):
                    yield name

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[Acquire]:
        if not self._max_bytes:  # its holder could leave nothing for the others
            yield lambda _: True
            return
        with self._lock_file(f"locks/{name}") as descriptor:
            yield lambda seconds: _acquire(descriptor, seconds)

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, "files", name[:2], name)

    def _make_room(self, size_file: int, wanted: int) -> None:
        recorded = os.pread(size_file, 32, 0).strip()
        if recorded.isdigit() and int(recorded) + wanted <= self._max_bytes:
            used = int(recorded)
        else:
            used = self._evict(int(self._max_bytes * _KEPT_SHARE) - wanted)
        os.pwrite(size_file, b"%-32d" % (used + wanted), 0)

    def _evict(self, max_bytes: int) -> int:
        files = []
        for folder, _, names in os.walk(os.path.join(self.folder, "files")):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found = os.stat(path)
                    files.append((found.st_mtime_ns, found.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= max_bytes:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used

    @contextlib.contextmanager
    def _lock_file(self, name: str) -> Iterator[int]:
        path = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "r+b", buffering=0, opener=_creating) as file:
            try:
                yield file.fileno()
            finally:
                with log.swallowing("releasing a lock"):
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may share the descriptor


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _acquire(descriptor: int, seconds: float) -> bool:
    from cukiln_core.retries import retry

    try:
        retry(
            lambda: fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB),
            lambda error: isinstance(error, BlockingIOError),
            seconds=seconds,
            pause=_POLL_SECONDS,
        )
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True
