"""The worker's end of the sandbox: hands a stage to the fork server, and reads what comes back."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from typing import IO

from cukiln_core.errors import Error
from cukiln_core.jobs import Stage
from cukiln_core.limits import MAX_CUBIN_BYTES, MIB
from cukiln_core.replies import Failure
from cukiln_core.values import Json, canonical_json
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.environment import bare_environment


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._starting = asyncio.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._has_started = False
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
        if self._fork_server:
            process, connection = self._fork_server
            connection.close()
            process.wait()
            self._fork_server = None

    async def run(self, stage: Stage, job: Json) -> tuple[Json, bytes]:
        """Runs one stage in a fresh child. Cancelling this ends the child."""
        fork_server = await self.start()
        line, wardens_end = socket.socketpair()
        with line, wardens_end, _memory_file() as job_file, _memory_file() as result_file:
            job_file.write(canonical_json(job | {"stage": stage}))
            job_file.seek(0)
            descriptors = [job_file.fileno(), result_file.fileno(), wardens_end.fileno()]
            socket.send_fds(fork_server, [canonical_json(self._limits)], descriptors)
            wardens_end.close()
            line.setblocking(False)
            verdict = await asyncio.get_running_loop().sock_recv(line, 1024)
            late, exit_code = json.loads(verdict) if verdict else (False, None)
            if late:
                raise Failure(stage, f"ended at the job time limit of {self._limits.seconds:g} s")
            result_file.seek(0)
            return _read_result(stage, result_file, exit_code)


def _start_fork_server(connection: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cukiln_worker.sandbox.fork_server", str(connection)],
        env=bare_environment(),
        pass_fds=[connection],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def _memory_file() -> IO[bytes]:
    # Not a path, which a child could point at one of the worker's own files.
    return open(os.memfd_create("cukiln-job"), "w+b")


def _read_result(stage: Stage, result: IO[bytes], exit_code: int | None) -> tuple[Json, bytes]:
    try:
        said = json.loads(result.readline(MAX_CUBIN_BYTES))
    except (ValueError, RecursionError):
        said = None
    match said:
        case {"failure": {"log": str(log), "exit_code": int() | None as code}}:
            raise Failure(stage, log, code)
        case dict() if exit_code == 0:
            output = result.read(MAX_CUBIN_BYTES + 1)
            if len(output) > MAX_CUBIN_BYTES:
                raise Failure(
                    stage, f"the output is over the limit of {MAX_CUBIN_BYTES // MIB} MiB"
                )
            return said, output
    raise Failure(stage, f"the child ended with status {exit_code} and no result")
