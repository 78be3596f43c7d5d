"""Asks the driver about a cubin, in a child, and decides whose fault a refusal is."""

import asyncio
import contextlib
import json
import logging
import signal
import sys
from collections.abc import Awaitable, Callable
from subprocess import DEVNULL, PIPE

from cukiln_core.entries import LoadCheck
from cukiln_core.values import Json
from cukiln_worker.sandbox.environment import bare_environment

logger = logging.getLogger("cukiln.worker")

# Starting the driver takes several seconds on a host with many GPUs.
_SECONDS = 30
# Each load makes a context, which takes some hundreds of megabytes of the GPU's memory.
_LOADS_AT_ONCE = 4
_CRASH = "the driver crashed"
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
# Any other error is about the GPU or the driver: busy, full, gone, or lacking a feature.
_ABOUT_THE_CUBIN = (
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_INVALID_PTX",
    "CUDA_ERROR_INVALID_SOURCE",
    "CUDA_ERROR_INVALID_VALUE",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "CUDA_ERROR_NOT_FOUND",
    "CUDA_ERROR_SHARED_OBJECT_INIT_FAILED",
    "CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND",
    _CRASH,
)

# Makes a cubin that is known to be good, or None if a refusal would prove nothing.
MakeControl = Callable[[], Awaitable[bytes | None]]


class Rejected(Exception):
    """The driver refused a cubin, and loads others from the same compiler."""


class Gpus:
    def __init__(self, seconds: int = _SECONDS) -> None:
        self._seconds = seconds
        self._loading = asyncio.Semaphore(_LOADS_AT_ONCE)
        self.targets: list[str] = []  # one for each GPU, by its ordinal

    async def find(self) -> None:
        said = await self._ask()
        self.targets = said.get("targets", [])
        if "error" in said:
            logger.info("no GPU, so cubins are not load-checked: %s", said["error"])

    async def check(self, cubin: bytes, target: str, make_control: MakeControl) -> LoadCheck | None:
        """None if the cubin could not be judged here. Raises Rejected."""
        if not cubin or (architecture := target.rstrip("af")) not in self.targets:
            return None
        ordinal = str(self.targets.index(architecture))
        said = await self._ask(ordinal, cubin=cubin)
        if "loaded" in said:
            loaded: LoadCheck = said["loaded"]
            return loaded
        # A driver that is too old gives the errors of a damaged cubin, but for every cubin.
        # Versions cannot tell: drivers load most cubins from a newer compiler.
        if (
            said["error"] in _ABOUT_THE_CUBIN
            and (control := await make_control())
            and "loaded" in await self._ask(ordinal, cubin=control)
        ):
            raise Rejected(said["error"])
        logger.warning("a cubin for %s could not be load-checked: %s", target, said["error"])
        return None

    async def _ask(self, *arguments: str, cubin: bytes = b"") -> Json:
        try:
            async with self._loading:
                output, exit_code = await self._run_child(arguments, cubin)
        except TimeoutError:
            return {"error": f"the driver gave no answer in {self._seconds} s"}
        except OSError as error:
            return {"error": str(error)}
        said = None
        with contextlib.suppress(IndexError, ValueError):
            said = json.loads(output.splitlines()[-1])
        match said:
            case {"targets": list()} | {"loaded": dict()} | {"error": str()}:
                return said
            case {"loading": True} if -exit_code in _CRASH_SIGNALS:
                return {"error": _CRASH}
        return {"error": f"the driver's process ended with status {exit_code}"}

    async def _run_child(self, arguments: tuple[str, ...], cubin: bytes) -> tuple[bytes, int]:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "cukiln_worker.gpu.driver", str(self._seconds + 1)),
            *arguments,
            env=bare_environment("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
            | {"CUDA_CACHE_DISABLE": "1", "CUDA_MODULE_LOADING": "EAGER"},
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            start_new_session=True,
        )
        try:
            async with asyncio.timeout(self._seconds):
                output, _ = await child.communicate(cubin)
            return output, await child.wait()
        finally:
            if child.returncode is None:
                child.kill()
                # A process that is stuck inside the kernel's driver cannot even be killed.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(child.communicate(), 1)
