"""The worker's end of a child that runs `driver.py`."""

import asyncio
import contextlib
import json
import signal
import sys
from subprocess import DEVNULL, PIPE
from typing import Self

from cukiln_core.limits import MIB
from cukiln_core.values import Json
from cukiln_worker.sandbox.fork_server_process import bare_environment

CRASH = "the driver crashed"
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class DriverProcess:
    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self._child = child

    @classmethod
    async def start(cls, *arguments: int) -> Self:
        """Starts the child. May raise OSError."""
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "cukiln_worker.gpu.driver", *map(str, arguments)),
            env=bare_environment("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
            | {"CUDA_CACHE_DISABLE": "1", "CUDA_MODULE_LOADING": "EAGER"},
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            start_new_session=True,
            limit=8 * MIB,
        )
        return cls(child)

    @property
    def has_ended(self) -> bool:
        return self._child.returncode is not None

    async def ask(self, cubin: bytes = b"") -> Json:
        assert self._child.stdin and self._child.stdout
        if cubin:
            self._child.stdin.write(len(cubin).to_bytes(8) + cubin)
        is_loading = False
        with contextlib.suppress(ValueError):
            while True:
                match said := json.loads(await self._child.stdout.readline()):
                    case {"targets": list()} | {"loaded": dict()} | {"error": str()}:
                        return said
                    case {"loading": True}:
                        is_loading = True
        if -(status := await self._child.wait()) in _CRASH_SIGNALS and is_loading:
            return {"error": CRASH}
        return {"error": f"the driver's process ended with status {status}"}

    async def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._child.kill()
        # A process that is stuck inside the kernel's driver cannot even be killed.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._child.communicate(b""), 1)
