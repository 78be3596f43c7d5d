"""Turns a request into an entry. The child compiles; the keys are computed out of its reach."""

import contextlib
import time
from typing import TypeGuard

from cukiln_core.cubin import is_whole_cubin
from cukiln_core.entries import CubinEntry, Entry, SourceEntry
from cukiln_core.jobs import Stage
from cukiln_core.keys import bytecode_key, source_key
from cukiln_core.replies import Failure
from cukiln_core.requests import TILE_IR_MAGIC, FinalRequest, Request, SourceRequest
from cukiln_core.values import Json
from cukiln_worker.compilers.toolkit import Toolkit
from cukiln_worker.gpu.controls import control_for
from cukiln_worker.gpu.load_check import Gpus, Rejected
from cukiln_worker.sandbox.child import Progress
from cukiln_worker.sandbox.runner import Sandbox


class Builder:
    """Builds with a compiler as it was when this was made, or not at all."""

    def __init__(self, sandbox: Sandbox, toolkit: Toolkit, gpus: Gpus) -> None:
        self._sandbox = sandbox
        self._toolkit = toolkit
        self._gpus = gpus
        self.stamp = toolkit.stamp()
        self.was_stale = False
        self.with_remarks = False  # whether the assembler makes them

    def is_stale(self) -> bool:
        self.was_stale |= self._toolkit.stamp() != self.stamp
        return self.was_stale

    async def build(self, request: Request, progress: Progress) -> Entry:
        """Raises Failure."""
        if isinstance(request, SourceRequest):
            return await self._run_frontend(request)
        return await self._run_last_stage(request, progress)

    async def _run_frontend(self, request: SourceRequest) -> SourceEntry:
        started = time.monotonic()
        said, bytecode = await self._sandbox.run(
            {"stage": "frontend"}, {"request": request.to_json()}
        )
        symbols, warnings, reached = map(said.get, ("symbols", "warnings", "reached"))
        if not (
            bytecode.startswith(TILE_IR_MAGIC)
            and _is_texts(symbols, len(request.signatures))
            and isinstance(warnings, list)
            and all(_is_texts(warning, 2) for warning in warnings)
            and isinstance(reached, list)
            and all(type(index) is int and 0 <= index < len(request.functions) for index in reached)
        ):
            raise Failure("frontend", "the frontend's result is malformed")
        return SourceEntry(
            key=source_key(request),
            assembly=request.assembly,
            bytecode_key=bytecode_key(request.second_stage(bytecode)),
            symbols=symbols,
            warnings=warnings,
            reached=reached,
            findings=said.get("findings"),
            seconds=round(time.monotonic() - started, 3),
            bytecode=bytecode,
        )

    async def _run_last_stage(self, request: FinalRequest, progress: Progress) -> CubinEntry:
        stage: Stage = "nvrtc" if request.route == "nvrtc" else "assembler"
        await self._gpus.expect(request.assembly.target)
        started = time.monotonic()
        said, cubin = await self._compile(stage, request, progress)
        seconds = round(time.monotonic() - started, 3)
        if self.is_stale():
            raise Failure("unavailable", "the worker's compiler was replaced")
        extras = str(said.get("extras", "")).encode(errors="replace")
        may_be_only_ptx = stage == "nvrtc" and not request.assembly.target.startswith("sm_")
        if b"\n" in extras or not (is_whole_cubin(cubin) or (may_be_only_ptx and not cubin)):
            raise Failure(stage, "the result is not a whole cubin")
        cpu_seconds = said.get("cpu_seconds")
        return CubinEntry(
            key=bytecode_key(request),
            assembly=request.assembly,
            flags=request.flags,
            log=str(said.get("log", "")),
            seconds=seconds,
            cubin=cubin,
            extras=extras,
            load_check=await self._check_load(stage, request, cubin),
            cpu_seconds=cpu_seconds if isinstance(cpu_seconds, float) else None,
        )

    async def _compile(
        self, stage: Stage, request: FinalRequest, progress: Progress | None = None
    ) -> tuple[Json, bytes]:
        setup = {"stage": stage, "toolkit": self._toolkit, "stamp": self.stamp}
        job = {"request": request.to_json(), "with_remarks": self.with_remarks}
        return await self._sandbox.run(setup, job, progress)

    async def _check_load(self, stage: Stage, request: FinalRequest, cubin: bytes) -> Json:
        async def make_control() -> bytes | None:
            with contextlib.suppress(Failure):
                if control := control_for(request, cubin):
                    return (await self._compile(stage, control))[1]
            return None

        try:
            return await self._gpus.check(cubin, request.assembly.target, make_control)
        except Rejected as rejected:
            raise Failure(stage, f"the CUDA driver rejected the cubin: {rejected}") from None


def _is_texts(value: object, count: int) -> TypeGuard[list[str]]:
    return isinstance(value, list) and [type(item) for item in value] == [str] * count
