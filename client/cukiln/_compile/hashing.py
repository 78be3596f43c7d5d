"""Hashes this machine's compiler in the background, while the program does something else."""

import functools
import os
from collections.abc import Callable

from cukiln import _log
from cukiln._budget import WaitBudget
from cukiln._cache.disk import Disk
from cukiln._cache.local_cache import LocalCache
from cukiln._faults import Faults
from cukiln._settings import Settings
from cukiln._tasks import Task, start_thread
from cukiln_compilers.toolkit import Toolkit, digest_of_piece

_MAX_THREADS = 8


class Hashing:
    def __init__(
        self, toolkit: Toolkit, fingerprint: str, keep: Callable[[str], None] | None = None
    ) -> None:
        """It leaves one core to the program. `keep` gets the hash even if nobody asks for it."""
        self._toolkit, self._keep = toolkit, keep
        self.fingerprint = fingerprint
        self.process = os.getpid()  # threads do not survive a fork
        self._tasks = [Task(functools.partial(digest_of_piece, each)) for each in toolkit.pieces()]
        self._is_closed = False
        for _ in range(min(len(os.sched_getaffinity(0)) - 1, _MAX_THREADS)):
            start_thread(self._work)

    def close(self) -> None:
        self._is_closed = True

    def result(self) -> str:
        # The last core too. Not on this thread, where a signal's exception would stick to a task.
        self._keep = None
        start_thread(self._work)
        return self._identity()

    def _identity(self) -> str:
        return self._toolkit.identity(lambda *_: [task.result() for task in self._tasks])

    def _work(self) -> None:
        for task in self._tasks:
            if not self._is_closed:
                task.run()
        if (keep := self._keep) and not self._is_closed and all(t.wait(0) for t in self._tasks):
            with _log.swallowing("keeping a compiler's hash"):
                keep(self._identity())


def quiet_cache(settings: Settings) -> LocalCache | None:
    """Gives the local cache for use before the first compile, which is the one to report faults."""
    if not (settings.cache_dir and settings.cache_bytes):
        return None
    disk = Disk(settings.cache_dir, settings.cache_bytes, settings.is_cache_private)
    return LocalCache(disk, Faults(False, warns=False), WaitBudget())


def hash_ahead(toolkit: Toolkit | None, settings: Settings) -> Hashing | None:
    """Begins, unless the local cache has the hash, or could not keep it for the next process."""
    if not (toolkit and (cache := quiet_cache(settings))):
        return None
    if cache.identity(fingerprint := toolkit.fingerprint(), settings.url):
        return None
    return Hashing(toolkit, fingerprint, lambda it: cache.set_metadata(it, "identity", fingerprint))
