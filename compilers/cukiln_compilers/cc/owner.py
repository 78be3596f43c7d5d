"""`cukiln run`, or a program that has called `install`, as the owner of the helpers below it.

A helper connects to its owner, and ends when that connection does. So it outlives no owner, however
that dies, and an owner can wait for its helpers' last uploads.
"""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cukiln_compilers.cc.launcher import (
    FOLDER_VARIABLE,
    PYTHON_VARIABLE,
    SILENCE_SECONDS,
    is_own_user,
)
from cukiln_compilers.cc.shims import make_shim_folder, variables_for
from cukiln_core import log

_OWNER_VARIABLE = "_CUKILN_OWNER"
# For the last uploads, which may be hundreds of megabytes.
_CLOSING_SECONDS = 60


class Owner(NamedTuple):
    address: str
    program: str  # its name, for prefetching
    folder: str  # against which the settings' relative paths were meant
    url: str | None


def find_owner(environment: Mapping[str, str]) -> Owner | None:
    return Owner(*json.loads(given)) if (given := environment.get(_OWNER_VARIABLE)) else None


@contextlib.contextmanager
def shim_environment(program: str, url: str | None) -> Iterator[dict[str, str]]:
    """Gives the variables under which compilers go through cuKiln. Its end waits for helpers."""
    variables, first_pid = {}, os.getpid()
    with contextlib.ExitStack() as closing:
        with log.swallowing("writing the compilers' shims"):
            if _can_start_python() and (shims := make_shim_folder(os.environ)):
                listener = closing.enter_context(socket.socket(socket.AF_UNIX))
                owner = Owner(f"\0cukiln-owner-{os.urandom(16).hex()}", program, os.getcwd(), url)
                listener.bind(owner.address)
                listener.listen(socket.SOMAXCONN)
                variables = variables_for(os.environ, shims) | {
                    _OWNER_VARIABLE: json.dumps(owner),
                    PYTHON_VARIABLE: sys.executable,
                    FOLDER_VARIABLE: os.path.dirname(__file__),
                }
        try:
            yield variables
        finally:
            if variables and os.getpid() == first_pid:
                with log.swallowing("waiting for the compilers' helpers"):
                    _wait_for_helpers(listener)


def _can_start_python() -> bool:
    """Says whether a shim could start this Python.

    A Python that is embedded in another program may have no command that works by itself.
    """
    is_python = os.path.basename(sys.executable or "").startswith("python")
    return is_python and "PYTHONHOME" not in os.environ


def _wait_for_helpers(listener: socket.socket) -> None:
    deadline, helpers = time.monotonic() + _CLOSING_SECONDS, []
    listener.setblocking(False)
    with contextlib.ExitStack() as connections:
        with contextlib.suppress(BlockingIOError):
            while helper := connections.enter_context(listener.accept()[0]):
                if is_own_user(helper) or not os.geteuid():
                    helpers.append(helper)
                    helper.shutdown(socket.SHUT_WR)
        for helper in helpers:
            # It sends heartbeats until it ends, so a frozen one costs only one silence.
            helper.settimeout(SILENCE_SECONDS)
            with log.swallowing("waiting for a helper"):
                while helper.recv(1024) and time.monotonic() < deadline:
                    pass
