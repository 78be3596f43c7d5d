"""The server as a program sees it: present, or away and being watched for in the background.

Each request runs on a thread of its own. So its caller can stop waiting whatever the request is
stuck in, and an exception from a signal handler never lands in the code that speaks HTTP.
"""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from cukiln import _log
from cukiln._budget import WaitBudget
from cukiln._lookups import Fault
from cukiln._tasks import Task, start_thread
from cukiln._transport.api import Api
from cukiln_core import limits
from cukiln_core.reasons import Reason

# The faults that cost a wait, or would if they were tried again.
_OUTAGES = (Reason.SERVER_AWAY, Reason.BAD_REPLY, Reason.OTHER_PROTOCOL, Reason.INTERNAL_ERROR)
_PROBE_SECONDS = 1.0

_Said = TypeVar("_Said")


class Remote:
    """After an outage no kernel waits for the server again until a probe has seen it answer.

    A `patient` caller has no other way to compile, so neither an outage nor the budget stops it.
    """

    def __init__(self, url: str | None, token: str | None, job: str, budget: WaitBudget) -> None:
        self.url = url
        self._token = token
        self._job = job
        self._budget = budget
        self._apis: dict[bool, Api] = {}
        self._closed = threading.Event()
        self.outage: Fault | None = None
        self._watcher_process: int | None = None

    def ask(self, question: Callable[[Api], _Said], patient: bool = False) -> _Said | Fault:
        task = self.task(question, patient)
        return task.result() if self.wait(task, patient) else too_slow()

    def task(self, question: Callable[[Api], _Said], patient: bool) -> Task[_Said | Fault]:
        """It has not begun, unless the fault is known already."""
        known = None if patient else self.outage
        if not self.url:
            known = Fault(Reason.NOT_INSTALLED, "call cukiln.install() to use a server")
        task: Task[_Said | Fault] = Task(
            lambda: known or self.ask_on_this_thread(question, patient)
        )
        if known:
            self._watch()
            task.run()
        return task

    def wait(self, task: Task[_Said], patient: bool) -> bool:
        """False if the budget runs out first. The task then goes on."""
        task.start()
        return task.wait() if patient else self._budget.wait(task.wait)

    def ask_on_this_thread(self, question: Callable[[Api], _Said], patient: bool) -> _Said | Fault:
        try:
            return question(self._api(patient))
        except Exception as error:
            _log.swallow(error, "a request")
            fault = Fault.of(error)
        if fault.reason in _OUTAGES and not patient:
            self.outage = fault
            self._watch()
        return fault

    def close(self) -> None:
        self._closed.set()
        for api in list(self._apis.values()):
            api.close()

    def _api(self, patient: bool) -> Api:
        assert self.url
        if patient not in self._apis:
            self._apis.setdefault(patient, Api(self.url, self._token, self._job, patient))
        if self._closed.is_set():
            self.close()  # so that it keeps no connection
        return self._apis[patient]

    def _watch(self) -> None:
        if self.outage and self._watcher_process != os.getpid():  # threads do not survive a fork
            self._watcher_process = os.getpid()
            start_thread(self._await_return)

    def _await_return(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            with _log.swallowing("a probe of the server"):
                self._api(patient=False).call("/healthz")
                break
        self.outage = self._watcher_process = None


def too_slow() -> Fault:
    seconds = limits.WAIT_BUDGET_SECONDS
    return Fault(Reason.SERVER_SLOW, f"this program has waited {seconds:g} s for it")
