"""The link to the server: up, or down and being probed in the background.

Each request runs on a thread of its own. So its caller can stop waiting whatever the request is
stuck in, and an exception from a signal handler never lands in the code that speaks HTTP.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from cukiln._faults import WaitBudget, Waiting
from cukiln._settings import Settings
from cukiln._tasks import Task, start_thread
from cukiln._transport.api import Api
from cukiln._transport.http import Http
from cukiln_core import log
from cukiln_core.errors import Fault, Reason
from cukiln_core.retries import retry

# The faults that cost a wait, or would if they were tried again.
_OUTAGES = (
    Reason.SERVER_AWAY,
    Reason.BAD_REPLY,
    Reason.OTHER_PROTOCOL,
    Reason.OTHER_USERS_SERVER,
    Reason.INTERNAL_ERROR,
)
_PROBE_SECONDS = 1.0

_Said = TypeVar("_Said")


class Link:
    """Runs requests to the server, and remembers an outage.

    After an outage no caller with a budget waits again until a probe has seen an answer.
    """

    def __init__(self, settings: Settings, budget: WaitBudget) -> None:
        self._settings, self._budget = settings, budget
        self.was_asked = False
        self.outage: Fault | None = None
        self._apis: dict[Waiting, Api] = {}
        self._parents: list[Api] = []  # kept, so that a forked child never closes them
        self._closed = threading.Event()
        self._is_probing = False

    def ask(
        self, question: Callable[[Api], _Said], waiting: Waiting = Waiting.WITHIN_BUDGET
    ) -> _Said | Fault:
        task = self.task(question, waiting)
        return task.result() if self.wait(task, waiting) else self._budget.fault()

    def task(
        self, question: Callable[[Api], _Said], waiting: Waiting = Waiting.WITHIN_BUDGET
    ) -> Task[_Said | Fault]:
        """Gives a request that has not begun, unless its fault is known already."""
        known = self.outage if waiting is Waiting.WITHIN_BUDGET else None
        if not self._settings.is_installed:
            known = Fault(Reason.NOT_INSTALLED, "call cukiln.install() to use a server")
        elif not self._settings.url:
            known = Fault(Reason.NO_SERVER, "CUKILN_URL is off, and no bundle has this kernel")
        task: Task[_Said | Fault] = Task(lambda: known or self._ask_now(question, waiting))
        if known:
            self._start_probing()
            task.run()
        return task

    def wait(self, task: Task[_Said], waiting: Waiting) -> bool:
        """Waits for a task. Gives False if the budget runs out first. The task then goes on."""
        self.was_asked = True
        task.start()
        return self._budget.wait(task.wait) if waiting is Waiting.WITHIN_BUDGET else task.wait()

    def close(self) -> None:
        self._closed.set()
        for api in list(self._apis.values()):
            api.close()

    def reset(self) -> None:
        """Forgets the parent's connections and threads, in a forked child."""
        self._parents += self._apis.values()
        self._apis, self._closed, self._is_probing = {}, threading.Event(), False

    def _ask_now(self, question: Callable[[Api], _Said], waiting: Waiting) -> _Said | Fault:
        try:
            return question(self._api(waiting))
        except Exception as error:
            log.swallow(error, "a request")
            fault = Fault.of(error)
        if fault.reason in _OUTAGES and waiting is Waiting.WITHIN_BUDGET:
            self.outage = fault
            self._start_probing()
        return fault

    def _api(self, waiting: Waiting) -> Api:
        url, token, job_label = self._settings.url, self._settings.token, self._settings.job_label
        assert url
        if waiting not in self._apis:
            http = Http(url, token, job_label, waits_for_dns=waiting is Waiting.UNTIL_ANSWERED)
            self._apis.setdefault(waiting, Api(http))
        if self._closed.is_set():
            self.close()  # so that it keeps no connection
        return self._apis[waiting]

    def _start_probing(self) -> None:
        if self.outage and not self._is_probing:
            self._is_probing = True
            start_thread(self._probe_until_it_answers)

    def _probe_until_it_answers(self) -> None:
        def probe() -> None:
            self._api(Waiting.WITHIN_BUDGET).call("/healthz")

        if not self._closed.wait(_PROBE_SECONDS):
            with log.swallowing("probing the server"):
                retry(probe, lambda _: True, pause=_PROBE_SECONDS, sleep=self._closed.wait)
        self.outage, self._is_probing = None, False
