"""Proves the confinement, on a file, a listener and a process that are made for the purpose."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable

from cukiln_core.replies import Failure
from cukiln_core.values import Json
from cukiln_worker.sandbox.runner import Sandbox


async def find_escapes(sandbox: Sandbox, setup: Json) -> list[str]:
    """Lists what a child with this setup could do and must not.

    A test that cannot run fails too.
    """
    await sandbox.start()
    tempfile.tempdir = None  # the one that was chosen may have been removed since
    waits_for_input = [sys.executable, "-I", "-S", "-c", "open(0).read()"]
    try:
        with (
            tempfile.NamedTemporaryFile(prefix="cukiln-self-test-") as file,
            socket.create_server(("127.0.0.1", 0)) as listener,
            subprocess.Popen(waits_for_input, stdin=subprocess.PIPE, env={}) as bystander,
        ):
            targets = {"file": file.name, "port": listener.getsockname()[1], "pid": bystander.pid}
            try:
                said, _ = await sandbox.run(setup, {"probe": targets})
            finally:
                bystander.kill()
    except OSError as error:
        return [f"it could not be set up: {error}"]
    except Failure as failure:
        return [f"it could not be run: {failure.log}"]
    return [f"a job could {deed}" for deed in said["succeeded"]]


def try_to_escape(targets: Json) -> list[str]:
    """Runs in the confined child, and names each attempt that succeeded."""

    def connect() -> None:
        with socket.socket() as connection:
            connection.connect(("127.0.0.1", targets["port"]))

    attempts: dict[str, Callable[[], None]] = {
        "read a file": lambda: os.close(os.open(targets["file"], os.O_RDONLY)),
        # This access mode asks neither to read nor to write.
        "empty a file": lambda: os.close(os.open(targets["file"], os.O_ACCMODE | os.O_TRUNC)),
        "connect to a listener": connect,
        "signal a process": lambda: os.kill(targets["pid"], signal.SIGTERM),
    }
    succeeded = []
    for deed, attempt in attempts.items():
        with contextlib.suppress(OSError):
            attempt()
            succeeded.append(deed)
    return succeeded
