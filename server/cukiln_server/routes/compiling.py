"""The routes that give entries: from the cache, or by a job."""

import time
from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_core.jobs import assembler_queue, queue_for
from cukiln_core.keys import key_of
from cukiln_core.reasons import Reason
from cukiln_core.replies import Outcome, frame
from cukiln_core.requests import BytecodeRequest, NvrtcRequest, Request, SourceRequest
from cukiln_server import schemas
from cukiln_server.access import require_role
from cukiln_server.bodies import documented, read_body
from cukiln_server.counting import count_answer, job_of
from cukiln_server.flights import Seat
from cukiln_server.headers import BINARY
from cukiln_server.hits import ENTRIES_PATH
from cukiln_server.misses import Miss
from cukiln_server.roster import Roster
from cukiln_server.routes.shared import GIVES_BYTES, KeyInPath, farm_of, streamed
from cukiln_server.waiting import wait_on

_Timeout = Annotated[
    float | None,
    Query(gt=0, allow_inf_nan=False, description="Stop waiting after this much assembler time"),
]
_Priority = Annotated[
    Literal["launch", "prewarm"], Query(description="Prewarming takes only idle workers")
]
_RETRY_SECONDS = 1
_STORES_NOTHING = Reason.SHARED_CACHE, "the server cannot reach its cache, so it stores nothing"
_RAN_AGAIN = Reason.WORKER_FAILED, "it was lost in the middle of a job, which had to run again"

router = APIRouter()


@router.get(ENTRIES_PATH + "{key}", **GIVES_BYTES)
async def get_entries(key: KeyInPath) -> Response:
    """The entries that answer the request with this key."""
    raise HTTPException(404, "no entry has this key")  # ServeHits has answered if one has


@router.post("/v1/compile/source", openapi_extra=documented(schemas.SourceBody), **GIVES_BYTES)
async def compile_source(
    http: fastapi.Request, timeout: _Timeout = None, priority: _Priority = "launch"
) -> Response:
    """Compiles a cuTile Python kernel. The reply is lines of JSON, then the entries."""
    body = await read_body(http, schemas.SourceBody)
    return await serve_compile(http, SourceRequest.from_json(body.model_dump()), timeout, priority)


@router.post("/v1/compile/bytecode", openapi_extra=documented(schemas.BytecodeBody), **GIVES_BYTES)
async def compile_bytecode(
    http: fastapi.Request, timeout: _Timeout = None, priority: _Priority = "launch"
) -> Response:
    """Assembles Tile IR bytecode. The reply is lines of JSON, then the entry."""
    body = await read_body(http, schemas.BytecodeBody)
    return await serve_compile(
        http, BytecodeRequest.from_json(body.model_dump()), timeout, priority
    )


@router.post("/v1/compile/nvrtc", openapi_extra=documented(schemas.NvrtcBody), **GIVES_BYTES)
async def compile_nvrtc(http: fastapi.Request, priority: _Priority = "launch") -> Response:
    """Compiles CUDA C++. The reply is lines of JSON, then the entry."""
    body = await read_body(http, schemas.NvrtcBody)
    return await serve_compile(http, NvrtcRequest.from_json(body.model_dump()), None, priority)


async def serve_compile(
    http: fastapi.Request, request: Request, timeout: float | None, priority: _Priority
) -> Response:
    farm, key, is_prewarm = farm_of(http), key_of(request), priority == "prewarm"
    asked_at = time.time()

    seat: Seat | None = None

    def finish(answer: bytes, outcome: Outcome) -> bytes:
        if not is_prewarm:
            count_answer(farm, http.scope, key, outcome)
            if outcome == "compiled":
                farm.ledger.record_miss(
                    Miss(key, asked_at, job_of(http.scope)), farm.roster.toolchains
                )
        last_line: dict[str, object] = {"outcome": outcome, "size": len(answer)}
        if outcome != "hit" and farm.store.is_failing:
            last_line["warning"] = _STORES_NOTHING
        elif seat and seat.flight.has_lost_a_worker:
            last_line["warning"] = _RAN_AGAIN
        return frame(last_line, answer)

    if answer := await farm.store.answer(key):
        return Response(finish(answer, "hit"), media_type=BINARY)
    require_role(http, "compile")
    await _require_workers(farm.roster, request)
    if not farm.flights.has_room(key, is_prewarm):
        raise HTTPException(429, "the queue is full", {"Retry-After": str(_RETRY_SECONDS)})
    seat = farm.flights.board(request, key, is_prewarm)
    return streamed(wait_on(seat, timeout, finish))


async def _require_workers(roster: Roster, request: Request) -> None:
    assembly = request.assembly
    if not roster.serving(queue_for(request)):
        await roster.refresh()
    if isinstance(request, NvrtcRequest):
        if not roster.serving(queue_for(request)):
            raise HTTPException(503, f"no worker has the NVRTC {assembly.assembler[:12]}")
        return
    if not (worker := roster.serving(assembler_queue(assembly.assembler))):
        raise HTTPException(503, f"no worker has the assembler {assembly.assembler[:12]}")
    if assembly.target not in worker.toolchain.targets:
        known = ", ".join(worker.toolchain.targets)
        raise HTTPException(422, f"unknown target {assembly.target}: the assembler has {known}")
    if assembly.host:
        # A worker of release 1 would drop the host, and it shares its queues with newer ones.
        queues = {assembler_queue(assembly.assembler), queue_for(request)}
        if any(queues & each.queues.keys() and not each.toolchain.host for each in roster.workers):
            raise HTTPException(503, f"a worker is too old to build for {assembly.host}")
    if isinstance(request, SourceRequest) and not roster.serving(queue_for(request)):
        wanted = f"cuda-tile {request.frontend} on Python {request.python}"
        wanted += (
            f" with version {request.checks['version']} of the checks" if request.checks else ""
        )
        raise HTTPException(503, f"no worker has {wanted}")
