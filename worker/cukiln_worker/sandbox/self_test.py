"""Proves the confinement, on a file, a listener and a process that are made for the purpose."""

import socket
import subprocess
import sys
import tempfile

from cukiln_core.replies import Failure
from cukiln_core.values import Json
from cukiln_worker.sandbox.runner import Sandbox


async def find_escapes(sandbox: Sandbox, setup: Json) -> list[str]:
    """What a child with this setup could do and must not. A test that cannot run fails too."""
    await sandbox.start()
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
