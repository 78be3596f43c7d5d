"""The worker's end of the sandbox: keeps the fork server running, and has it make children."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from collections import Counter

from cukiln_core.errors import Error
from cukiln_core.jobs import Stage
from cukiln_core.values import Json
from cukiln_worker.sandbox.child import Child
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.environment import bare_environment

# Lets the result reach its client, or the next stage begin, before the CPU is used for a spare.
_SPARE_DELAY_SECONDS = 0.02


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._starting = asyncio.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._has_started = False
        self._running: Counter[Stage] = Counter()
        self._spares: dict[Stage, tuple[Json, Child]] = {}
        self.missing_confinement: list[str] = []

    async def start(self) -> socket.socket:
        """Starts the fork server unless it is running, and waits until it is warm."""
        async with self._starting:
            if self._fork_server and self._fork_server[0].poll() is None:
                return self._fork_server[1]
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._fork_server = _start_fork_server(theirs.fileno()), ours
            ours.setblocking(False)
            if not (ready := await asyncio.get_running_loop().sock_recv(ours, 1024)):
                raise Error("the fork server did not start; its error is above")
            missing = json.loads(ready)
            if self._has_started and missing != self.missing_confinement:
                self.close()  # the self-test's verdict was about the first one
                raise Error("a new fork server would confine jobs differently")
            self._has_started, self.missing_confinement = True, missing
            return ours

    def close(self) -> None:
        while self._spares:
            self._spares.popitem()[1][1].close()
        if self._fork_server:
            process, connection = self._fork_server
            connection.close()
            process.wait()
            self._fork_server = None

    async def run(self, setup: Json, job: Json) -> tuple[Json, bytes]:
        """Runs one stage in a fresh child. Cancelling this ends the child.

        `setup` names the stage and its compiler. When no job of the stage is left, the next one's
        child is made in advance: forking, confining and warming it take twice a small frontend run.
        """
        fork_server, stage = await self.start(), setup["stage"]
        child = self._take_spare(setup) or Child(fork_server, self._limits, setup)
        self._running[stage] += 1
        try:
            with contextlib.closing(child):
                return await child.run(job)
        finally:
            self._running[stage] -= 1
            asyncio.get_running_loop().call_later(_SPARE_DELAY_SECONDS, self._make_spare, setup)

    def _take_spare(self, setup: Json) -> Child | None:
        its_setup, child = self._spares.pop(setup["stage"], (None, None))
        if child and not (its_setup == setup and child.is_waiting):
            child.close()
            return None
        return child

    def _make_spare(self, setup: Json) -> None:
        stage = setup["stage"]
        if self._fork_server and not self._running[stage] and stage not in self._spares:
            with contextlib.suppress(OSError):  # the next job will meet it, and say so
                child = Child(self._fork_server[1], self._limits, setup | {"is_spare": True})
                self._spares[stage] = setup, child


def _start_fork_server(connection: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cukiln_worker.sandbox.fork_server", str(connection)],
        env=bare_environment(),
        pass_fds=[connection],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
