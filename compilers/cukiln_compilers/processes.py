"""Runs a compiler's process to its end, or until its output is no longer needed."""

import math
import subprocess
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukiln_compilers.framework import IsCancelled, Made

_POLL_SECONDS = 0.02


class Assembled(NamedTuple):
    cubin: bytes
    log: str
    extras: bytes  # one line of JSON, or nothing

    @property
    def made(self) -> Made:
        return Made({"cubin": self.cubin, "extras": self.extras}, self.log)


class Cancelled(Exception):
    """The caller no longer needed the output, so the compiler was killed."""


def run_process(
    command: Sequence[str],
    timeout: float | None = None,
    is_cancelled: IsCancelled | None = None,
    **options: Any,
) -> subprocess.CompletedProcess[bytes]:
    """Runs a command, and captures its output. Raises Cancelled, TimeoutExpired or OSError."""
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
