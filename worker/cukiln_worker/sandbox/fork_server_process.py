"""The worker's handle on one fork server: starts it, checks that it answers, and ends it."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter

from cukiln_core.errors import Error
from cukiln_core.values import Json, canonical_json
from cukiln_worker.sandbox.child import Child, Progress, memory_file, receive
from cukiln_worker.sandbox.confinement import Limits

# Lets a job begin, or its result reach its client, before the CPU is used for a spare.
_SPARE_DELAY_SECONDS = 0.02
_START_SECONDS = 120
_PING_SECONDS = 3
_EXIT_SECONDS = 1
# All that Python needs to find itself.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "TMPDIR")


class ForkServerProcess:
    def __init__(
        self, limits: Limits, only_for: Json = None, missing_confinement: list[str] | None = None
    ) -> None:
        """With a setup in `only_for`, it prepares that one compiler, and preloads no other.

        It refuses to start unless it lacks just the `missing_confinement`, once that is known.
        """
        self._limits, self.only_for = limits, only_for
        self.missing_confinement = missing_confinement
        self._starting = asyncio.Lock()
        self._process: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._running: Counter[str] = Counter()
        self._spares: dict[str, tuple[Json, Child]] = {}
        self.used_at = time.monotonic()
        self.is_ready = False  # whether it is warm, and answers
        self.became_ready = asyncio.Event()

    @property
    def is_in_use(self) -> bool:
        return any(self._running.values())

    async def start(self) -> socket.socket:
        """Starts it unless it is running, and waits until it is warm. Raises Error or OSError."""
        async with self._starting:
            if self.is_ready and self._process and self._process[0].poll() is None:
                return self._process[1]
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._process = _launch(theirs.fileno(), self.only_for), ours
            try:
                await self._await_warm(ours)
            except BaseException:
                self.close()
                raise
            self.is_ready = True
            self.became_ready.set()
            return ours

    async def _await_warm(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        try:
            ready = await receive(connection, _START_SECONDS)
        except TimeoutError:
            raise Error(f"the fork server did not start in {_START_SECONDS} s") from None
        if not ready:
            raise Error("the fork server did not start; its error is in the worker's log")
        missing = json.loads(ready)
        if self.missing_confinement not in (None, missing):  # the probe was of the first one
            raise Error("a new fork server would confine jobs differently")
        self.missing_confinement = missing

    async def ping(self) -> None:
        """Closes it, and raises Error, if it does not answer."""
        # On a copy, since a job may replace a dead fork server meanwhile, and close the original.
        with (await self.start()).dup() as connection:
            try:
                connection.send(b"?")
                await receive(connection, _PING_SECONDS)
            except (BlockingIOError, TimeoutError):
                self.close()
                raise Error(f"it gave no answer in {_PING_SECONDS} s") from None

    def close(self) -> None:
        """Ends the fork server and its spare children. Running jobs go on."""
        self.is_ready = False
        while self._spares:
            self._spares.popitem()[1][1].close()
        if self._process:
            process, connection = self._process
            connection.close()
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            self._process = None

    async def run(self, setup: Json, job: Json, progress: Progress | None) -> tuple[Json, bytes]:
        """Runs a job in a child of this fork server.

        Unless several jobs of the stage are running, the next one's child is made in advance.
        Forking, confining and warming a child take twice as long as a small frontend run.
        """
        stage, later = setup["stage"], asyncio.get_running_loop().call_later
        self._running[stage] += 1
        try:
            connection = await self.start()
            child = self._take_spare(setup) or Child(connection, self._limits, setup)
            later(_SPARE_DELAY_SECONDS, self._make_spare, setup)
            with contextlib.closing(child):
                return await child.run(job, progress)
        finally:
            self._running[stage] -= 1
            self.used_at = time.monotonic()
            later(_SPARE_DELAY_SECONDS, self._make_spare, setup)

    def _take_spare(self, setup: Json) -> Child | None:
        its_setup, child = self._spares.pop(setup["stage"], (None, None))
        if child and not (its_setup == setup and child.is_waiting):
            child.close()
            return None
        return child

    def _make_spare(self, setup: Json) -> None:
        stage = setup["stage"]
        is_wanted = self._running[stage] <= 1 and stage not in self._spares
        if is_wanted and self.is_ready and self._process:
            with contextlib.suppress(OSError):  # the next job will meet it, and say so
                child = Child(self._process[1], self._limits, setup | {"is_spare": True})
                self._spares[stage] = setup, child


def bare_environment(*also_inherited: str) -> dict[str, str]:
    """Gives the environment of the worker's children, which is built up from nothing."""
    names = (*_INHERITED_VARIABLES, *also_inherited)
    inherited = {name: os.environ[name] for name in names if name in os.environ}
    return inherited | {"PATH": os.defpath, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}


def _launch(connection: int, only_for: Json) -> subprocess.Popen[bytes]:
    with memory_file() as given:
        os.pwrite(given.fileno(), canonical_json(only_for), 0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "cukiln_worker.sandbox.fork_server", str(connection)],
            env=bare_environment(),
            pass_fds=[connection],
            stdin=given,
            start_new_session=True,
        )
