"""The worker's handle on one confined child, from its fork to its result."""

import asyncio
import contextlib
import ctypes
import json
import os
import socket
import time
from collections.abc import Callable
from typing import IO

from cukiln_core.limits import MAX_OUTPUT_BYTES, MIB
from cukiln_core.replies import Failure, frame
from cukiln_core.values import Json, canonical_json
from cukiln_worker.sandbox.confinement import Limits

# Well before any cleaner of temporary files could take a waiting child's folder.
_MAX_WAIT_SECONDS = 3600
_SILENCE_SECONDS = 5
# What the supervisor sends while the child runs. Its last message is JSON.
HEARTBEAT = b"."
_libc = ctypes.CDLL(None, use_errno=True)  # conda-forge's Python has no os.memfd_create
_MFD_CLOEXEC = 1

# Such a function is told how long the child has been seen to run.
Progress = Callable[[float], None]


class Child:
    """A child that confines itself for `setup` at once, and then waits for its one job."""

    def __init__(self, fork_server: socket.socket, limits: Limits, setup: Json) -> None:
        self._limits = limits
        self._stage: str = setup["stage"]
        self._forked_at = time.monotonic()
        self._line, supervisors_end = socket.socketpair()
        with supervisors_end, contextlib.ExitStack() as exits:
            exits.enter_context(self._line).setblocking(False)
            self._job, self._result = (exits.enter_context(memory_file()) for _ in range(2))
            # pwrite, since the child shares the file's position.
            self._setup_bytes = os.pwrite(self._job.fileno(), frame(setup), 0)
            descriptors = [self._job.fileno(), self._result.fileno(), supervisors_end.fileno()]
            socket.send_fds(fork_server, [canonical_json(limits)], descriptors)
            self.close = exits.pop_all().close  # which ends the child

    @property
    def is_waiting(self) -> bool:
        try:
            self._line.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return time.monotonic() - self._forked_at < _MAX_WAIT_SECONDS
        return False

    async def run(self, job: Json, progress: Progress | None) -> tuple[Json, bytes]:
        os.pwrite(self._job.fileno(), canonical_json(job), self._setup_bytes)
        with contextlib.suppress(ConnectionError):  # the supervisor has gone
            self._line.send(b"!")
        try:
            verdict = await self._await_verdict(progress)
        except TimeoutError:
            silence = f"the worker's sandbox was silent for {_SILENCE_SECONDS} s"
            raise Failure("unavailable", silence) from None
        late, exit_code = json.loads(verdict) if verdict else (False, None)
        if late:
            limit = f"the job time limit of {self._limits.seconds:g} s"
            raise Failure(self._stage, f"ended at {limit}")
        self._result.seek(0)
        return _read_result(self._stage, self._result, exit_code)

    async def _await_verdict(self, progress: Progress | None) -> bytes:
        first_heard = None
        while received := await receive(self._line, _SILENCE_SECONDS):
            if verdict := received.lstrip(HEARTBEAT):
                return verdict
            first_heard = first_heard or time.monotonic()
            if progress:
                progress(time.monotonic() - first_heard)
        return b""


async def receive(connection: socket.socket, seconds: int) -> bytes:
    """Gives the next bytes, or none if the other end has gone.

    Raises TimeoutError after `seconds` of silence.
    """
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor := connection.fileno(), readable.set)
    try:
        # Second by second, so that a pause of the whole machine counts as one at most.
        for _ in range(seconds):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await readable.wait()
                return connection.recv(4096)
    except ConnectionError:
        return b""
    finally:
        loop.remove_reader(descriptor)
    raise TimeoutError


def memory_file() -> IO[bytes]:
    """Opens a file with no path, since a child could point a path at one of the worker's files."""
    if (descriptor := _libc.memfd_create(b"cukiln-job", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def _read_result(stage: str, result: IO[bytes], exit_code: int | None) -> tuple[Json, bytes]:
    try:
        said = json.loads(result.readline(MAX_OUTPUT_BYTES))
    except (ValueError, RecursionError):
        said = None
    match said:
        case {"failure": {"log": str(log), "exit_code": int() | None as code}}:
            raise Failure(stage, log, code)
        case dict() if exit_code == 0:
            output = result.read(MAX_OUTPUT_BYTES + 1)
            if len(output) > MAX_OUTPUT_BYTES:
                raise Failure(
                    stage, f"the output is over the limit of {MAX_OUTPUT_BYTES // MIB} MiB"
                )
            return said, output
    if exit_code is None:
        raise Failure("unavailable", "the worker's sandbox ended before the job did")
    raise Failure(stage, f"the child ended with status {exit_code} and no result")
