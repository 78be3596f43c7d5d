"""Sends requests ahead on background threads.

Not a ThreadPoolExecutor, which would hold up a program's exit for compiles that nobody awaits.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

# Each holds one connection, and more would only lengthen the server's queue.
_MOST_AT_ONCE = 64

_Given = TypeVar("_Given")
_Made = TypeVar("_Made")


class Ahead:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._free_threads = threading.Semaphore(_MOST_AT_ONCE)

    def submit(self, work: Callable[[], _Made]) -> Callable[[], _Made]:
        """Gives a function that waits for the result, or does the work if no thread has begun."""
        future: Future[_Made] = Future()
        self._waiting.append((future, work))
        if self._free_threads.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._work, name="cukiln-ahead", daemon=True).start()
        return lambda: work() if future.cancel() else future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()

    def _work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                future, work = self._waiting.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work())
                    except Exception as error:
                        future.set_exception(error)
        self._free_threads.release()


def map_ahead(work: Callable[[_Given], _Made], items: Iterable[_Given]) -> Iterator[_Made]:
    """As `map`, with the work for later items already under way."""
    with Ahead() as ahead:
        for result in [ahead.submit(functools.partial(work, item)) for item in items]:
            yield result()
