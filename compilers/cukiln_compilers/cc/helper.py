"""The helper's loop. It serves each call on a thread, so all share one session with the server."""

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Callable

from cukiln_compilers.cc.caller import Caller
from cukiln_compilers.cc.launcher import HEARTBEAT_SECONDS, is_own_user
from cukiln_compilers.cc.owner import Owner
from cukiln_compilers.cc.serving import CallHandler, get_ready
from cukiln_compilers.framework import Cache
from cukiln_core.limits import TOOLCHAIN_TTL_SECONDS
from cukiln_core.mode import Optimized
from cukiln_core.requests import Label

# An idle helper ends, and the next call starts another. What it has prefetched would be dropped
# by then in any case.
_IDLE_SECONDS, _IDLE_SECONDS_WITHOUT_OWNER = TOOLCHAIN_TTL_SECONDS, 10


class Helper:
    def __init__(self, cache: Cache, is_wanted: bool, owner: Owner | None) -> None:
        self._cache, self._is_wanted = cache, is_wanted
        self._callers: dict[Caller, threading.Thread] = {}
        self._getting_ready = threading.Lock()
        self._has_ended = False
        self._owner: socket.socket | None = None
        cache.expect(Label(owner.program if owner else "", "", Optimized(3, False)))
        if owner and not (connection := socket.socket(socket.AF_UNIX)).connect_ex(owner.address):
            self._owner = connection

    def serve(self, listener: socket.socket, close: Callable[[], None]) -> None:
        """Returns when the owner has ended or no call has come for a while, and after `close`."""
        threading.Thread(target=self._keep_beating, daemon=True).start()
        idle_seconds = _IDLE_SECONDS if self._owner else _IDLE_SECONDS_WITHOUT_OWNER
        with listener, selectors.DefaultSelector() as selector:
            for each in filter(None, [listener, self._owner]):
                selector.register(each, selectors.EVENT_READ)
            while (ready := selector.select(idle_seconds)) or self._callers:
                if any(key.fileobj is self._owner for key, _ in ready):
                    break
                if ready:
                    self._begin(listener.accept()[0])
        self._has_ended = True
        # A call that is still open belongs to a process that has outlived the program.
        for caller, thread in self._callers.copy().items():
            caller.is_abandoned = True
            if caller.answered_at:
                thread.join()
        close()

    def _begin(self, connection: socket.socket) -> None:
        caller = Caller(connection)
        thread = threading.Thread(target=self._answer, args=(connection, caller), daemon=True)
        self._callers[caller] = thread
        thread.start()

    def _answer(self, connection: socket.socket, caller: Caller) -> None:
        try:
            if not is_own_user(connection):
                return
            if (call := caller.receive_call()).command and self._is_wanted:
                CallHandler(self._cache, caller, call).answer()
            elif self._is_wanted and self._getting_ready.acquire(blocking=False):
                get_ready(self._cache, call)
        finally:
            caller.run_the_real_one()  # unless it has had an answer
            del self._callers[caller]
            connection.close()

    def _keep_beating(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            for caller in self._callers.copy():
                caller.beat()
            if self._has_ended and self._owner:
                with contextlib.suppress(OSError):
                    self._owner.send(b".")
