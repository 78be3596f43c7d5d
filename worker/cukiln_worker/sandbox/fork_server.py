"""The warmed process that children are forked from.

Its argument is a socket to the worker. Its input is the one setup that it is dedicated to, or null.
"""

import contextlib
import gc
import json
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.compiler import Compiler
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.replies import Failure, frame
from cukiln_core.values import Json, canonical_json
from cukiln_worker.sandbox.child import HEARTBEAT
from cukiln_worker.sandbox.confinement import Limits, confine, find_missing, prepare_to_confine
from cukiln_worker.sandbox.probe import try_to_escape

_DESCRIPTORS_PER_JOB = 3  # the job, its result, and a line to the worker
_HEARTBEAT_SECONDS, _FOLDER_SECONDS = 0.25, 1.0


def main(worker: socket.socket) -> None:
    prepare_to_confine()
    _load(json.load(sys.stdin))
    missing = find_missing(tempfile.gettempdir())
    gc.freeze()  # a collection in a child would copy every page that it visits
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    worker.send(canonical_json(missing))
    while True:
        message, descriptors, _, _ = socket.recv_fds(worker, 1024, _DESCRIPTORS_PER_JOB)
        if not message:
            return
        if not descriptors:  # the worker asks whether we still answer
            worker.send(message)
            continue
        _fork(_supervise_child, worker, Limits(*json.loads(message)), missing, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _load(only_for: Json) -> None:
    """Prepares the compiler that this setup names. Without one, it preloads every compiler."""
    if not only_for:
        for compiler in COMPILERS.values():
            compiler.preload()
        return
    toolkit = Toolkit(*only_for["toolkit"])
    COMPILERS[only_for["stage"]].prepare(toolkit)
    # The first files may come back, and their jobs must not find others loaded.
    if toolkit.fingerprint() != only_for["fingerprint"]:
        sys.exit(f"{toolkit.program} was replaced before it had been loaded")


def _supervise_child(
    worker: socket.socket, limits: Limits, missing: list[str], job: int, result: int, line: int
) -> None:
    """Ends the child and all that it started: when it is done, late, or no longer wanted."""
    worker.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        if not os.path.isdir(tempfile.gettempdir()):
            tempfile.tempdir = None  # it has been removed, so the next usual one will do
        folder = tempfile.mkdtemp(prefix="cukiln-job-")
    except OSError as error:
        failure = Failure("unavailable", f"the job's folder could not be made: {error}")
        os.write(result, frame({"failure": failure.to_json()}))
        return
    ended, held_by_child = os.pipe()
    start_signal, signal_start = os.pipe()
    others = line, signal_start

    def be_the_child() -> None:
        _run_confined(folder, limits, missing, job, result, start_signal, others)
        os.write(held_by_child, b"!")

    child = _fork(be_the_child)
    with contextlib.suppress(OSError):  # the child does the same, and either may come first
        os.setpgid(child, child)
    os.close(held_by_child)
    while not (ready := select.select([ended, line], [], [], _FOLDER_SECONDS)[0]):
        if not os.path.isdir(folder):  # a spare that has lost it is of no use
            os.killpg(child, signal.SIGKILL)
    if line in ready and os.read(line, 1):
        os.write(signal_start, b"!")
    in_time = _await_end(ended, line, limits.seconds)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    # A child that has finished is not awaited first: freeing its memory takes milliseconds.
    exit_code = 0 if ended in in_time and os.read(ended, 1) else _await_exit_code(child)
    with contextlib.suppress(ConnectionError):
        os.write(line, canonical_json([not in_time, exit_code]))
    os.waitpid(child, 0)
    shutil.rmtree(folder, ignore_errors=True)


def _await_end(ended: int, line: int, seconds: float) -> list[int]:
    """Gives those of the two descriptors that became readable in time.

    Sends heartbeats meanwhile.
    """
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        # A worker that is not reading must not keep us from the deadline.
        if select.select([], [line], [], 0)[1]:
            with contextlib.suppress(ConnectionError):
                os.write(line, HEARTBEAT)
        if readable := select.select([ended, line], [], [], min(left, _HEARTBEAT_SECONDS))[0]:
            return readable
    return []


def _await_exit_code(child: int) -> int:
    """Gives the child's exit code, which is negative for a signal.

    The child is left to be reaped.
    """
    ending = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert ending
    return ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status


def _run_confined(
    folder: str,
    limits: Limits,
    missing: list[str],
    job_file: int,
    result_file: int,
    start_signal: int,
    supervisors_descriptors: Iterable[int],
) -> None:
    os.setpgid(0, 0)
    for descriptor in supervisors_descriptors:
        os.close(descriptor)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    os.chdir(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    with open(job_file, "rb") as job, open(result_file, "wb") as result:
        setup = json.loads(job.readline())
        compiler, toolkit = COMPILERS[setup["stage"]], Toolkit(*setup["toolkit"])
        try:
            confine(folder, compiler.prepare(toolkit), limits, missing)
            if setup.get("is_spare"):
                compiler.warm_up()
            if os.read(start_signal, 1):
                result.write(frame(*_run_job(compiler, toolkit, json.load(job))))
        except Failure as failure:
            result.write(frame({"failure": failure.to_json()}))
        except Exception:
            failed = Failure(setup["stage"], traceback.format_exc())
            result.write(frame({"failure": failed.to_json()}))


def _run_job(compiler: Compiler[Any], toolkit: Toolkit, job: Json) -> tuple[Json, bytes]:
    if "probe" in job:
        return {"succeeded": try_to_escape(job["probe"])}, b""
    request, before = compiler.request_type.from_json(job["request"]), _cpu_seconds()
    said, content = compiler.run(toolkit, request, job["options"])
    return said | {"cpu_seconds": round(_cpu_seconds() - before, 3)}, content


def _cpu_seconds() -> float:
    """Gives ours and our children's. `os.times` would round each part down by up to 10 ms."""
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def _fork(run: Callable[..., None], *arguments: object) -> int:
    if child := os.fork():
        return child
    try:
        run(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # the worker has gone
        main(socket.socket(fileno=int(sys.argv[1])))
