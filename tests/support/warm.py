"""Starts Python programs by forking a parent that has imported their libraries already.

A parent holds only other people's code, so cuKiln itself starts afresh in every child.
"""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_SCRIPT = str(Path(__file__).with_name("warm_parent.py"))
_FIRST_VARIABLES = dict(os.environ)
_SERVICE_LIBRARIES = """
import alembic.command, alembic.config, cachetools, docket, fastapi, httptools, httpx, obstore
import prometheus_client, redis.asyncio, uvicorn, uvloop
import sqlalchemy.dialects.postgresql.psycopg, sqlalchemy.dialects.sqlite
"""


class Parent:
    """Runs `code` once. Its children keep the variables that only a process's start reads."""

    def __init__(self, code, environment):
        folder = tempfile.mkdtemp(prefix="cukiln-warm-")  # pytest's own is too long for a socket
        self._address = os.path.join(folder, "socket")
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, "parent", self._address, code],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        atexit.register(self._end)
        assert self._process.stdout.readline() == b"ready\n"

    def python(self, pid_file="-"):
        """Gives the words that stand for `python` in a command."""
        return [sys.executable, "-I", "-S", _SCRIPT, "proxy", self._address, str(pid_file)]

    def _end(self):
        with self._process:
            self._process.kill()


class Forked:
    """A Popen whose pid is a forked child's. It waits on the child's proxy."""

    def __init__(self, parent, words, **options):
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as told:
            with open(writing, "wb"):
                command = [*parent.python(writing), *words]
                self._proxy = subprocess.Popen(command, pass_fds=[writing], **options)
            self.pid = int(told.read(99))

    def __getattr__(self, name):
        return getattr(self._proxy, name)

    def send_signal(self, number):
        if self._proxy.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def popen(command, env=None, **options):
    """Starts a server, a worker or a command as Popen would. Forks it if nothing would differ."""
    command = [*map(str, command)]
    is_plain = command[:2] == [sys.executable, "-P"]
    if is_plain and _read_at_start(env or os.environ) == _read_at_start(_FIRST_VARIABLES):
        return Forked(_parent_of_services(), command[1:], env=env, **options)
    return subprocess.Popen(command, env=env, **options)


def run(command, **options):
    """Runs a command to its end, and captures its output as text."""
    process = popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    output, errors = process.communicate(timeout=200)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _read_at_start(environment):
    return {k: text for k, text in environment.items() if k.startswith(("PYTHON", "LD_", "LC_"))}


@functools.cache
def _parent_of_services():
    return Parent(_SERVICE_LIBRARIES, _FIRST_VARIABLES)
