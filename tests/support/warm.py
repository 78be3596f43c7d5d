"""Starts Python programs by forking a parent that has imported their libraries already.

No parent holds the `cukiln` package, so the client and the command start afresh in every child.
A parent of programs holds none of our code at all, since the order of their imports matters.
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
import cukiln_server.runtime.service
"""
_COMMAND_LIBRARIES = """
import sys, h11, cukiln._cli.main, cukiln._transport.api, cukiln_compilers.cc.owner
for name in [name for name in sys.modules if name.partition(".")[0] == "cukiln"]:
    del sys.modules[name]
"""
_READ_AT_START = ("PYTHON", "LD_", "LC_", "XDG_DATA_HOME")


class Parent:
    """Runs `code` once. Its children keep the variables that only a process's start reads."""

    def __init__(self, code, environment, ends_quickly=False):
        """If it `ends_quickly`, a child that succeeds runs its exit handlers, and frees nothing."""
        folder = tempfile.mkdtemp(prefix="cukiln-warm-")  # pytest's own is too long for a socket
        self._address = os.path.join(folder, "socket")
        ending = "quick" if ends_quickly else "usual"
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, "parent", self._address, ending, code],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        atexit.register(self._end)
        ready, *packages = self._process.stdout.readline().decode().split()
        assert ready == "ready"
        # Every Python has imported setuptools' hook before it reads its path's folders.
        self._packages = {*packages, "sitecustomize"} - {"_distutils_hack"}

    def is_hidden_by(self, python_path):
        """Whether a new Python would take any of the parent's imports from these folders."""
        folders = filter(os.path.isdir, python_path.split(os.pathsep))
        names = {name.partition(".")[0] for folder in folders for name in os.listdir(folder)}
        return bool(names & self._packages)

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
    command, environment = [*map(str, command)], env or os.environ
    if command[:2] == [sys.executable, "-P"] and _starts_as_we_did(environment, command):
        parent = _parent_of_commands() if _is_a_clients(command) else _parent_of_services()
        if not parent.is_hidden_by(environment.get("PYTHONPATH", "")):
            return Forked(parent, command[1:], env=env, **options)
    return subprocess.Popen(command, env=env, **options)


def run(command, **options):
    """Runs a command to its end, and captures its output as text."""
    process = popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    output, errors = process.communicate(timeout=200)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _is_a_clients(command):
    is_ours = command[2:4] == ["-m", "cukiln"]
    return is_ours and command[4:5] not in (["serve"], ["worker"], ["token"])


def _starts_as_we_did(environment, command):
    changed = {name for name, _ in environment.items() ^ _FIRST_VARIABLES.items()} - {"PYTHONPATH"}
    if command[2:5] == ["-m", "cukiln", "run"]:
        changed -= {"LD_LIBRARY_PATH"}  # it only passes this on to its program
    return not any(name.startswith(_READ_AT_START) for name in changed)


@functools.cache
def _parent_of_commands():
    return Parent(_COMMAND_LIBRARIES, _FIRST_VARIABLES)


@functools.cache
def _parent_of_services():
    return Parent(_SERVICE_LIBRARIES, _FIRST_VARIABLES)
