"""The helper's end of the connection to one launcher."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cukiln_compilers.cc import launcher
from cukiln_compilers.files import status

_POLL_MILLISECONDS = 100


class Call(NamedTuple):
    command: list[str]  # empty if the launcher only wants the helper to get ready
    cwd: str  # as a compiler would name it in debug info
    environment: Mapping[str, str]
    is_at_a_terminal: bool
    began_at: float = 0  # in the launcher, which may have had to start the helper

    def absolute(self, path: str) -> str:
        return path if path.startswith("/") else f"{self.cwd}/{path}"


class ProcessResult(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


class CallerGone(Exception):
    """The launcher has ended, or has been stopped."""


class Caller:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self.is_compiling = self.is_abandoned = False
        self.answered_at: float | None = None
        connection.settimeout(launcher.SILENCE_SECONDS)

    def receive_call(self) -> Call:
        command, real_cwd, variables, *rest = launcher.receive(self._connection)
        environment = {os.fsdecode(name): os.fsdecode(text) for name, text in variables.items()}
        cwd, named = os.fsdecode(real_cwd), environment.get("PWD", "")
        found = named != cwd and named.startswith("/") and status(named)
        if found and os.path.samestat(found, os.stat(cwd)):
            cwd = named
        return Call([*map(os.fsdecode, command)], cwd, environment, *rest)

    def compile(
        self, command: Sequence[str], variables: Mapping[str, str], meanwhile: Callable[[], None]
    ) -> ProcessResult:
        """Has the launcher run this, and calls `meanwhile` now and then. Raises CallerGone."""
        encoded = {os.fsencode(name): os.fsencode(text) for name, text in variables.items()}
        compiler, self.is_compiling = None, True
        try:
            self._send(launcher.COMPILE, [*map(os.fsencode, command)], encoded)
            while (said := launcher.receive(self._connection))[0] == launcher.ALIVE:
                compiler = said[1]
                meanwhile()
        except OSError as error:
            if compiler and isinstance(error, ConnectionError):
                # No launcher can pass SIGKILL on, which was meant for the compiler.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(compiler, signal.SIGKILL)
            raise CallerGone from error
        finally:
            self.is_compiling = False
        return ProcessResult(*said[1:])

    def finish(self, ran: ProcessResult) -> None:
        """Lets the launcher end. Only the first answer counts."""
        self._answer(launcher.DONE, *ran)

    def run_the_real_one(self, note: str = "") -> None:
        self._answer(launcher.REAL, os.fsencode(note))

    def wait_for_the_real_one(self, note: str) -> None:
        """Has the launcher run the real compiler, and waits so that its time is known."""
        with contextlib.ExitStack() as closing, contextlib.suppress(OSError):
            credentials = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            process = os.pidfd_open(int.from_bytes(credentials[:4], sys.byteorder))
            closing.callback(os.close, process)
            self.run_the_real_one(note)
            (ending := select.poll()).register(process, select.POLLIN)
            while not (ending.poll(_POLL_MILLISECONDS) or self.is_abandoned):
                pass
        self.run_the_real_one(note)

    def beat(self) -> None:
        if not (self.is_compiling or self.answered_at):
            with contextlib.suppress(OSError):
                self._send(launcher.ALIVE)

    def _answer(self, *message: object) -> None:
        if not self.answered_at:
            self.answered_at = time.time()
            with contextlib.suppress(OSError):
                self._send(*message)

    def _send(self, *message: object) -> None:
        with self._sending:
            launcher.send(self._connection, *message)
