"""Turns a request into an entry. The child compiles; the keys are computed out of its reach."""

import asyncio
import contextlib
import time
from typing import Any

from cukiln_compilers.compiler import Compiler, Installation, Output
from cukiln_compilers.cubin import is_relocatable
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.replies import Failure
from cukiln_core.requests import Request
from cukiln_core.values import Json
from cukiln_worker.gpu.load_check import Gpus, Rejected
from cukiln_worker.sandbox.child import Progress
from cukiln_worker.sandbox.runner import Sandbox


class Builder:
    """Builds with a compiler as it was when this was made, or not at all."""

    installation: Installation  # once it has been inspected

    def __init__(
        self, compiler: Compiler[Any], toolkit: Toolkit, sandbox: Sandbox, gpus: Gpus
    ) -> None:
        self.compiler = compiler
        self.toolkit = toolkit
        self._sandbox = sandbox
        self._gpus = gpus
        self.fingerprint = toolkit.fingerprint()
        self.setup = {"stage": compiler.stage, "toolkit": toolkit, "fingerprint": self.fingerprint}
        self.was_stale = self.was_used = False

    def is_stale(self) -> bool:
        try:
            self.was_stale |= self.toolkit.fingerprint() != self.fingerprint
        except OSError:
            self.was_stale = True
        return self.was_stale

    async def build(self, request: Request, progress: Progress) -> Entry:
        """Compiles a request in the sandbox, and load-checks its cubin. Raises Failure."""
        self.was_used = True
        await self._gpus.expect(request.assembly.target)
        started = time.monotonic()
        try:
            output = await self._run(request, progress)
        except Failure:
            await self._require_unchanged()  # a damaged compiler's failure is not the kernel's
            raise
        seconds = round(time.monotonic() - started, 3)
        await self._require_unchanged()
        entry = await asyncio.to_thread(self.compiler.entry, request, output, seconds)
        if isinstance(entry, OutputEntry) and (cubin := entry.outputs.get("cubin")):
            return entry._replace(load_check=await self._check_load(request, cubin))
        return entry

    async def _require_unchanged(self) -> None:
        if await asyncio.to_thread(self.is_stale):  # NVRTC has thousands of headers
            raise Failure("unavailable", "the worker's compiler was replaced")

    async def _run(self, request: Request, progress: Progress | None = None) -> Output:
        job = {"request": request.to_json(), "options": self.installation.options}
        return Output(*await self._sandbox.run(self.setup, job, progress))

    async def _check_load(self, request: Request, cubin: bytes) -> Json:
        async def make_control() -> bytes | None:
            with contextlib.suppress(Failure):
                if control := control_request_for(self.compiler, request, cubin):
                    return (await self._run(control)).content
            return None

        try:
            return await self._gpus.check(cubin, request.assembly.target, make_control)
        except Rejected as rejected:
            log = f"the CUDA driver rejected the cubin: {rejected}"
            raise Failure(self.compiler.stage, log) from None


def control_request_for(compiler: Compiler[Any], request: Request, cubin: bytes) -> Request | None:
    """Gives the load check's control request, or None for a cubin that need not load alone.

    Such a cubin waits for a linker, or for the sanitizer.
    """
    return (
        None
        if request.assembly.memcheck or is_relocatable(cubin)
        else compiler.control_request(request)
    )
