"""Work on background threads.

The threads of concurrent.futures would hold up a program's exit for work that nobody awaits.
"""

import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from cukiln_core.log import pass_on_interrupt

# Each holds one connection, and more would only lengthen the server's queue.
_MAX_THREADS = 64

_Given = TypeVar("_Given")
_Made = TypeVar("_Made")

# Hold this to import on a background thread. A child that was forked meanwhile would wait for
# that module for ever.
fork_lock = threading.RLock()
os.register_at_fork(
    before=fork_lock.acquire,
    after_in_parent=fork_lock.release,
    after_in_child=fork_lock.release,
)


def start_thread(work: Callable[[], object]) -> bool:
    """Starts a daemon thread. Gives False if none can start, as when Python is exiting."""
    try:
        threading.Thread(target=work, name="cukiln", daemon=True).start()
    except RuntimeError as error:
        pass_on_interrupt(error)
        return False
    return True


def is_multiprocessing_child() -> bool:
    """Says whether `multiprocessing` has started this process.

    Such a process, as Inductor's are, ends without closing anything.
    """
    return bool((module := sys.modules.get("multiprocessing")) and module.parent_process())


class Task(Generic[_Made]):
    """Runs once, however many ask it to. A waiter can give up on it at any time."""

    def __init__(self, work: Callable[[], _Made]) -> None:
        self._work = work
        self._claim = threading.Lock()
        self._done = threading.Event()
        self._result: _Made
        self._error: BaseException | None = None

    def start(self) -> Self:
        """Runs it on a thread of its own, unless it has begun."""
        if not self._claim.locked() and not start_thread(self.run):
            self.run()
        return self

    def run(self) -> None:
        if self._claim.acquire(blocking=False):
            try:
                self._result = self._work()
            except BaseException as error:
                self._error = error
            del self._work  # which often refers to this task, and would keep its result in memory
            self._done.set()

    def wait(self, seconds: float | None = None) -> bool:
        return self._done.wait(seconds)

    def result(self) -> _Made:
        self.start().wait()
        if self._error:
            raise self._error
        return self._result


class TaskPool:
    """Runs tasks in order, a bounded number at once. Those not begun at its exit are left."""

    def __init__(self, threads: int = _MAX_THREADS) -> None:
        self._waiting: deque[Task[Any]] = deque()
        self._free_threads = threading.Semaphore(threads)

    def submit(self, task: Task[_Made]) -> Task[_Made]:
        self._waiting.append(task)
        if self._free_threads.acquire(blocking=False) and not start_thread(self._work):
            self._work()
        return task

    def close(self) -> None:
        self._waiting.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(self) -> None:
        while True:
            with contextlib.suppress(IndexError):
                while True:
                    self._waiting.popleft().run()
            self._free_threads.release()
            # A task that came just before the release has started no thread.
            if not (self._waiting and self._free_threads.acquire(blocking=False)):
                return


def map_ahead(work: Callable[[_Given], _Made], items: Iterable[_Given]) -> Iterator[_Made]:
    """Yields what `map` would, with the work for later items already under way."""
    with TaskPool() as pool:
        for task in [pool.submit(Task(functools.partial(work, item))) for item in items]:
            yield task.result()
