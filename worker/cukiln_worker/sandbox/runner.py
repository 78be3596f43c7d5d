"""The worker's end of the sandbox: keeps the fork server running, and has it make children."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
from collections import Counter

from cukiln_core.errors import Error
from cukiln_core.values import Json
from cukiln_worker.sandbox.child import Child, Progress, receive
from cukiln_worker.sandbox.confinement import Limits

logger = logging.getLogger("cukiln.worker")

# Lets the result reach its client, or the next stage begin, before the CPU is used for a spare.
_SPARE_DELAY_SECONDS = 0.02
_START_SECONDS = 120
_PING_INTERVAL_SECONDS, _PING_SECONDS = 1, 3
_EXIT_SECONDS = 1
# All that Python needs to find itself.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "TMPDIR")


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._starting = asyncio.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._has_started = False
        self._running: Counter[str] = Counter()
        self._spares: dict[str, tuple[Json, Child]] = {}
        self.missing_confinement: list[str] = []
        self.is_ready = False  # whether the fork server is warm, and answers
        self.became_ready = asyncio.Event()

    async def start(self) -> socket.socket:
        """Starts the fork server unless it is running, and waits until it is warm."""
        async with self._starting:
            if self.is_ready and self._fork_server and self._fork_server[0].poll() is None:
                return self._fork_server[1]
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._fork_server = _start_fork_server(theirs.fileno()), ours
            ours.setblocking(False)
            try:
                ready = await receive(ours, _START_SECONDS)
            except TimeoutError:
                self.close()
                raise Error(f"the fork server did not start in {_START_SECONDS} s") from None
            if not ready:
                raise Error("the fork server did not start; its error is above")
            missing = json.loads(ready)
            if self._has_started and missing != self.missing_confinement:
                self.close()  # the probe's verdict was about the first one
                raise Error("a new fork server would confine jobs differently")
            self._has_started, self.missing_confinement = True, missing
            self.is_ready = True
            self.became_ready.set()
            return ours

    async def keep_responsive(self) -> None:
        """Replaces a fork server that has ended or stopped answering. Running jobs go on."""
        while True:
            await asyncio.sleep(_PING_INTERVAL_SECONDS)
            try:
                await self._ping(await self.start())
            except (Error, OSError) as error:
                logger.warning("the fork server is being replaced: %s", error)

    async def _ping(self, fork_server: socket.socket) -> None:
        # On a copy, since a job may replace a dead fork server meanwhile, and close the original.
        with fork_server.dup() as connection:
            try:
                connection.send(b"?")
                await receive(connection, _PING_SECONDS)
            except (BlockingIOError, TimeoutError):
                self.close()
                raise Error(f"it gave no answer in {_PING_SECONDS} s") from None

    def close(self) -> None:
        self.is_ready = False
        while self._spares:
            self._spares.popitem()[1][1].close()
        if self._fork_server:
            process, connection = self._fork_server
            connection.close()
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            self._fork_server = None

    async def run(
        self, setup: Json, job: Json, progress: Progress | None = None
    ) -> tuple[Json, bytes]:
        """Runs one stage in a fresh child. Cancelling this ends the child.

        `setup` names the stage and its compiler. When no job of the stage is left, the next one's
        child is made in advance: forking, confining and warming it take twice a small frontend run.
        """
        fork_server, stage = await self.start(), setup["stage"]
        child = self._take_spare(setup) or Child(fork_server, self._limits, setup)
        self._running[stage] += 1
        try:
            with contextlib.closing(child):
                return await child.run(job, progress)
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
        is_wanted = not self._running[stage] and stage not in self._spares
        if is_wanted and self.is_ready and self._fork_server:
            with contextlib.suppress(OSError):  # the next job will meet it, and say so
                child = Child(self._fork_server[1], self._limits, setup | {"is_spare": True})
                self._spares[stage] = setup, child


def bare_environment(*also_inherited: str) -> dict[str, str]:
    """That of the worker's children, which is built up from nothing."""
    names = (*_INHERITED_VARIABLES, *also_inherited)
    inherited = {name: os.environ[name] for name in names if name in os.environ}
    return inherited | {"PATH": os.defpath, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}


def _start_fork_server(connection: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cukiln_worker.sandbox.fork_server", str(connection)],
        env=bare_environment(),
        pass_fds=[connection],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
