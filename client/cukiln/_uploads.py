"""Gives the server what this machine has compiled, while the program goes on."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from cukiln._faults import Faults, WaitBudget
from cukiln._run_log import append_unsaved
from cukiln._settings import FIRST_PID
from cukiln._tasks import Task, TaskPool, is_multiprocessing_child, start_thread
from cukiln._transport.api import Api
from cukiln._transport.link import Link
from cukiln_core import log
from cukiln_core.errors import Fault, Reason
from cukiln_core.limits import RENEWAL_SECONDS
from cukiln_core.requests import Key, Request
from cukiln_core.values import Json

# The last uploads get this long at exit, even if the wait budget is spent.
_CLOSING_SECONDS = 0.25

_Said = TypeVar("_Said")


class Lease:
    """The turn to compile a key. It is renewed until it ends, so a frozen process loses it."""

    def __init__(self, api: Api, key: Key, name: str) -> None:
        self.name = name
        self._api, self._key = api, key
        self._has_ended = threading.Event()
        self._is_used = False
        self._keeper = Task(self._keep)
        start_thread(self._keeper.run)

    def use(self) -> None:
        """Keeps it for an upload, which must then `end` it."""
        self._is_used = True

    def end(self, is_uploaded: bool) -> None:
        self._is_used = is_uploaded
        self._has_ended.set()

    def release_if_unused(self) -> None:
        """Lets a waiter take over at once."""
        if not self._is_used:
            self._has_ended.set()

    def wait_for_release(self, seconds: float) -> None:
        if not self._is_used:
            self._keeper.wait(seconds)

    def _keep(self) -> None:
        while not self._has_ended.wait(RENEWAL_SECONDS):
            with log.swallowing("renewing a lease"):
                self._api.renew(self._key, self.name)
        if not self._is_used:
            with log.swallowing("releasing a lease"):
                self._api.release(self._key, self.name)


class Uploads:
    """Sends uploads in order, since a frontend's entry must follow the one that it leads to."""

    def __init__(self, link: Link, faults: Faults, budget: WaitBudget) -> None:
        self._link, self._faults, self._budget = link, faults, budget
        self._pool = TaskPool(threads=1)
        self._leases: set[Lease] = set()  # of the uploads that have not ended
        self._is_forbidden = False
        if is_multiprocessing_child():
            from multiprocessing.util import Finalize

            Finalize(None, self.close, exitpriority=0)

    def add(self, request: Request, entry: bytes, lease: Lease, query: Json) -> None:
        """Queues the upload of a leased entry.

        In strict mode it waits, and raises CacheError if the entry was not taken.
        """

        def send() -> Fault | None:
            said = self._ask(lambda api: api.upload(request, entry, query | {"lease": lease.name}))
            lease.end(is_uploaded=said is True)
            self._leases.discard(lease)
            if isinstance(said, Fault):
                return said
            return None if said else Fault(Reason.REFUSED, "this token may no longer upload")

        self._leases.add(lease)
        lease.use()
        self._submit(send)

    def add_frontend_entry(self, request: Request, entry: bytes, seconds: float) -> None:
        """Queues the upload of a frontend's entry.

        It takes no lease, and is only a shortcut, so a refusal is no fault.
        """

        def offer() -> None:
            self._offer(request, entry)
            if self._is_forbidden:
                append_unsaved("frontend", seconds)

        self._submit(offer)

    def add_piece(self, request: Request, entry: bytes) -> None:
        """Sends it at once, so that only one is in memory. A piece that is lost is a later miss."""
        self._offer(request, entry)

    def close(self) -> None:
        last = self._pool.submit(Task(lambda: None))
        if not (self._budget.wait(last.wait) or last.wait(_CLOSING_SECONDS)):
            self._faults.warn(self._budget.fault(), "some kernels were not shared")
        self._pool.close()
        # The program may live on, and would renew these for ever.
        for lease in self._leases.copy():
            lease.end(is_uploaded=False)

    def _offer(self, request: Request, entry: bytes) -> None:
        if not self._is_forbidden:
            self._is_forbidden = self._ask(lambda api: api.upload(request, entry, {})) is False

    def _ask(self, question: Callable[[Api], _Said]) -> _Said | Fault:
        (task := self._link.task(question)).run()
        return task.result()

    def _submit(self, send: Callable[[], Fault | None]) -> None:
        def send_and_warn() -> Fault | None:
            if (fault := send()) and not self._faults.strict:
                self._faults.warn(fault, "a kernel was not shared")
            return fault

        task = self._pool.submit(Task(send_and_warn))
        if self._faults.strict:
            task.wait()
            if fault := task.result():
                raise fault.as_error()
        elif os.getpid() != FIRST_PID or is_multiprocessing_child():
            # Such a process is often ended by `os._exit` or by a signal.
            self._budget.wait(task.wait)
