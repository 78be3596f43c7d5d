"""Runs a compiler's process to its end, or until its output is no longer needed."""

import math
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_POLL_SECONDS = 0.02

IsCancelled = Callable[[], bool]


class Assembled(NamedTuple):
    cubin: bytes
    log: str
    extras: bytes  # JSON, or empty


class Cancelled(Exception):
    """The caller no longer needed the output, so the compiler was killed."""


def run_process(
    command: Sequence[str],
    timeout: float | None = None,
    is_cancelled: IsCancelled | None = None,
    **options: Any,
) -> subprocess.CompletedProcess[bytes]:
    """Raises Cancelled, TimeoutExpired, or OSError if it cannot be started."""
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if not is_cancelled:
        return subprocess.run(command, timeout=timeout, **options)
    deadline = time.monotonic() + (timeout or math.inf)
    if is_cancelled():
        raise Cancelled
    with subprocess.Popen(command, **options) as process:
        try:
            while True:
                try:
                    output = process.communicate(timeout=_POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    if time.monotonic() > deadline:
                        raise
                    if is_cancelled():
                        raise Cancelled from None
                else:
                    return subprocess.CompletedProcess(command, process.returncode, *output)
        finally:
            process.kill()
