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
from cukiln._retries import retry
from cukiln._settings import Settings
from cukiln._tasks import Task, start_thread
from cukiln._transport.api import Api
from cukiln._transport.http import Http
from cukiln_core import limits
from cukiln_core.reasons import Reason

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


class Remote:
    """After an outage no kernel waits for the server again until a probe has seen it answer.

    A caller with no other way to compile bypasses this breaker, and the wait budget too.
    """

    def __init__(self, settings: Settings, budget: WaitBudget) -> None:
        self.url = settings.url
        self._settings = settings
        self.was_asked = False
        self._budget = budget
        self._apis: dict[tuple[int, bool], Api] = {}
        self._closed = threading.Event()
        self.outage: Fault | None = None
        self._watcher_process: int | None = None

    def ask(self, question: Callable[[Api], _Said], bypass_breaker: bool = False) -> _Said | Fault:
        task = self.task(question, bypass_breaker)
        return task.result() if self.wait(task, bypass_breaker) else too_slow()

    def task(self, question: Callable[[Api], _Said], bypass_breaker: bool) -> Task[_Said | Fault]:
        """It has not begun, unless the fault is known already."""
        known = None if bypass_breaker else self.outage
        if not self._settings.is_installed:
            known = Fault(Reason.NOT_INSTALLED, "call cukiln.install() to use a server")
        elif not self.url:
            known = Fault(Reason.NO_SERVER, "CUKILN_URL is off, and no bundle has this kernel")
        task: Task[_Said | Fault] = Task(
            lambda: known or self._ask_on_this_thread(question, bypass_breaker)
        )
        if known:
            self._watch()
            task.run()
        return task

    def wait(self, task: Task[_Said], bypass_breaker: bool) -> bool:
        """False if the budget runs out first. The task then goes on."""
        self.was_asked = True
        task.start()
        return task.wait() if bypass_breaker else self._budget.wait(task.wait)

    def _ask_on_this_thread(
        self, question: Callable[[Api], _Said], bypass_breaker: bool
    ) -> _Said | Fault:
        try:
            return question(self._api(bypass_breaker))
        except Exception as error:
            _log.swallow(error, "a request")
            fault = Fault.of(error)
        if fault.reason in _OUTAGES and not bypass_breaker:
            self.outage = fault
            self._watch()
        return fault

    def close(self) -> None:
        self._closed.set()
        for api in list(self._apis.values()):
            api.close()

    def _api(self, bypass_breaker: bool) -> Api:
        assert self.url
        if (key := (os.getpid(), bypass_breaker)) not in self._apis:  # a forked child needs its own
            http = Http(
                self.url,
                self._settings.token,
                self._settings.job_label,
                waits_for_dns=bypass_breaker,
            )
            self._apis.setdefault(key, Api(http))
        if self._closed.is_set():
            self.close()  # so that it keeps no connection
        return self._apis[key]

    def _watch(self) -> None:
        if self.outage and self._watcher_process != os.getpid():  # threads do not survive a fork
            self._watcher_process = os.getpid()
            start_thread(self._await_return)

    def _await_return(self) -> None:
        def probe() -> None:
            self._api(bypass_breaker=False).call("/healthz")

        if not self._closed.wait(_PROBE_SECONDS):
            with _log.swallowing("probing the server"):
                retry(probe, lambda _: True, pause=_PROBE_SECONDS, sleep=self._closed.wait)
        self.outage = self._watcher_process = None


def too_slow() -> Fault:
    seconds = limits.WAIT_BUDGET_SECONDS
    return Fault(Reason.SERVER_SLOW, f"this program has waited {seconds:g} s for it")
