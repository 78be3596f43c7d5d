"""Hashes this machine's compiler in the background, while the program does something else."""

import functools
import os
from collections.abc import Callable

from cukiln._tasks import Task, start_thread
from cukiln_compilers.toolkit import Toolkit, digest_of_piece
from cukiln_core import log

_MAX_THREADS = 8


class Hashing:
    def __init__(self, toolkit: Toolkit, keep: Callable[[str], None]) -> None:
        """Starts hashing on all cores but one. `keep` gets the hash even if nobody asks for it."""
        self._toolkit = toolkit
        self._keep: Callable[[str], None] | None = keep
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
            with log.swallowing("keeping a compiler's hash"):
                keep(self._identity())
