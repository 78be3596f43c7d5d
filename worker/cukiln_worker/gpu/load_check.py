"""Asks the driver about a cubin, in a child, and decides whose fault a refusal is."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from cukiln_core.values import Json
from cukiln_worker.gpu.driver_process import CRASH, DriverProcess

logger = logging.getLogger("cukiln.worker")

# Starting the driver takes several seconds on a host with many GPUs.
_SECONDS = 30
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
    CRASH,
)

# Makes a cubin that is known to be good, or None if a refusal would prove nothing.
MakeControl = Callable[[], Awaitable[bytes | None]]


class Rejected(Exception):
    """The driver refused a cubin, and loads others from the same compiler."""


class Gpus:
    def __init__(self, seconds: int = _SECONDS) -> None:
        self._seconds = seconds
        self._lock = asyncio.Lock()
        self._loaders: dict[int, DriverProcess] = {}
        self.targets: list[str] = []  # one for each GPU, by its ordinal

    async def find(self) -> None:
        said = await self._in_time(self._list())
        self.targets = said.get("targets", [])
        if "error" in said:
            logger.info("no GPU, so cubins are not load-checked: %s", said["error"])

    async def expect(self, target: str) -> None:
        """Has the driver start while the cubin is still being made."""
        if (ordinal := self._ordinal_for(target)) is not None and not self._lock.locked():
            async with self._lock:
                with contextlib.suppress(OSError):
                    await self._loader(ordinal)

    async def check(self, cubin: bytes, target: str, make_control: MakeControl) -> Json:
        """Loads a cubin, and gives what the driver says of it, or None if it cannot be judged here.

        Raises Rejected.
        """
        if not cubin or (ordinal := self._ordinal_for(target)) is None:
            return None
        said = await self._in_time(self._load(ordinal, cubin))
        if "loaded" in said:
            return said["loaded"]
        # A driver that is too old gives the errors of a damaged cubin, but for every cubin.
        # Versions cannot tell: drivers load most cubins from a newer compiler.
        if (
            said["error"] in _ABOUT_THE_CUBIN
            and (control := await make_control())
            and "loaded" in await self._in_time(self._load(ordinal, control))
        ):
            raise Rejected(said["error"])
        logger.warning("a cubin for %s could not be load-checked: %s", target, said["error"])
        return None

    async def aclose(self) -> None:
        while self._loaders:
            await self._loaders.popitem()[1].end()

    def _ordinal_for(self, target: str) -> int | None:
        architecture = target.rstrip("af")
        return self.targets.index(architecture) if architecture in self.targets else None

    async def _load(self, ordinal: int, cubin: bytes) -> Json:
        async with self._lock:
            said = await self._try_to_load(ordinal, cubin)
            # Only a process that has seen no other cubin may blame this one.
            return said if "loaded" in said else await self._try_to_load(ordinal, cubin)

    async def _try_to_load(self, ordinal: int, cubin: bytes) -> Json:
        loader, said = await self._loader(ordinal), {}
        try:
            return (said := await loader.ask(cubin))
        finally:
            if "loaded" not in said:
                await self._loaders.pop(ordinal).end()

    async def _loader(self, ordinal: int) -> DriverProcess:
        if ordinal not in self._loaders or self._loaders[ordinal].has_ended:
            self._loaders[ordinal] = await DriverProcess.start(self._seconds + 1, ordinal)
        return self._loaders[ordinal]

    async def _list(self) -> Json:
        process = await DriverProcess.start(self._seconds + 1)
        try:
            return await process.ask()
        finally:
            await process.end()

    async def _in_time(self, asking: Awaitable[Json]) -> Json:
        try:
            return await asyncio.wait_for(asking, self._seconds)
        except TimeoutError:
            return {"error": f"the driver gave no answer in {self._seconds} s"}
        except OSError as error:
            return {"error": str(error)}
