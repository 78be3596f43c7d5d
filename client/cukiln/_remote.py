"""The server as the client sees it: present, or away and being watched for in the background."""

import contextlib
import os
import threading
from collections.abc import Iterator

from cukiln._api import Api
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason

# The faults that cost a wait, or would if they were tried again.
_OUTAGES = (Reason.SERVER_AWAY, Reason.BAD_REPLY, Reason.QUEUE_TOO_LONG, Reason.OTHER_PROTOCOL)
_PROBE_SECONDS = 1.0
_HOLD_OFF_GROWTH = 8
_LONGEST_HOLD_OFF_SECONDS = 600.0


class Remote:
    """After an outage no kernel waits for the server again until a probe has seen it answer."""

    def __init__(self, url: str | None, token: str | None, job: str) -> None:
        self.url = url
        self._token = token
        self._job = job
        self._api: Api | None = None
        self._closed = threading.Event()
        self._outage: CacheError | None = None
        self._outages_in_a_row = 0
        self._watcher_process: int | None = None

    @contextlib.contextmanager
    def reach(self, insist: bool = False) -> Iterator[Api]:
        """`insist` is for a caller with no other way to compile."""
        if (outage := self._outage) and not insist:
            self._watch()
            raise CacheError(outage.reason, outage.detail)
        try:
            yield self._connected()
        except CacheError as fault:
            if fault.reason in _OUTAGES and not insist:
                self._outages_in_a_row += self._outage is None
                self._outage = CacheError(fault.reason, fault.detail)
                self._watch()
            raise

    @property
    def is_away(self) -> bool:
        return self._outage is not None

    def has_served(self) -> None:
        self._outages_in_a_row = 0

    def close(self) -> None:
        self._closed.set()
        if self._api:
            self._api.close()

    def _connected(self) -> Api:
        assert self.url
        if self._api is None:
            api = Api(self.url, self._token, self._job)
            self._api = self._api or api  # another thread may have come first
        return self._api

    def _watch(self) -> None:
        if self._watcher_process != os.getpid():  # threads do not survive a fork
            self._watcher_process = os.getpid()
            with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
                threading.Thread(
                    target=self._await_return, name="cukiln-probe", daemon=True
                ).start()

    def _await_return(self) -> None:
        # A server that answers probes and stalls compiles is tried less and less often.
        growth = _HOLD_OFF_GROWTH ** min(self._outages_in_a_row - 1, 10)
        wait = min(_PROBE_SECONDS * growth, _LONGEST_HOLD_OFF_SECONDS)
        while not self._closed.wait(wait):
            with contextlib.suppress(CacheError):
                self._connected().call("/healthz")
                break
            wait = _PROBE_SECONDS
        self._outage = self._watcher_process = None
        if self._closed.is_set():
            self.close()
