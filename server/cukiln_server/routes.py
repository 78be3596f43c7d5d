"""The HTTP API."""

from typing import Annotated, Any, Literal
from urllib.parse import unquote

import fastapi
from fastapi import APIRouter, HTTPException, Path, Query, Response
from fastapi.responses import JSONResponse, StreamingResponse

from cukiln_core.jobs import Announcement, assembler_queue, queue_for
from cukiln_core.keys import SourceKey, key_of
from cukiln_core.limits import MAX_JOB_LENGTH, MAX_LISTED
from cukiln_core.replies import OUTCOMES, Outcome, hit_rate
from cukiln_core.requests import JOB_HEADER, BytecodeRequest, NvrtcRequest, Request, SourceRequest
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_server import schemas
from cukiln_server.access import require_role
from cukiln_server.bodies import documented, read_body
from cukiln_server.farm import Farm
from cukiln_server.replays import replayed
from cukiln_server.roster import Roster
from cukiln_server.waiting import answered, wait_on

_BINARY = "application/octet-stream"
_GIVES_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {_BINARY: {}}}},
}
_Timeout = Annotated[
    float | None,
    Query(gt=0, allow_inf_nan=False, description="Stop waiting after this much assembler time"),
]
_Priority = Annotated[
    Literal["launch", "prewarm"], Query(description="Prewarming takes only idle workers")
]
_Key = Annotated[str, Path(pattern=schemas.DIGEST_PATTERN)]
_RETRY_SECONDS = 1

router = APIRouter(responses={"4XX": {"model": schemas.Problem}, 503: {"model": schemas.Problem}})


@router.get("/v1/entries/{key}", **_GIVES_BYTES)
async def get_entries(http: fastapi.Request, key: _Key) -> Response:
    """The entries that answer the request with this key."""
    farm = _farm(http)
    if not (answer := await farm.store.answer(SourceKey(key))):
        raise HTTPException(404, "no entry has this key")
    _count(http, key, "hit")
    return Response(answer, media_type=_BINARY)


@router.get("/v1/requests")
async def list_requests(
    http: fastapi.Request,
    job: Annotated[str | None, Query(pattern=r"^[^\x00]*$")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
) -> list[schemas.Recorded]:
    """The most used of the recorded requests: of one CUKILN_JOB, or of all."""
    require_role(http, "compile")
    return [schemas.Recorded(**row) for row in await _farm(http).ledger.most_used(job, limit)]


@router.get("/v1/requests/{key}")
async def get_request(http: fastapi.Request, key: _Key) -> Response:
    """The recorded request with this key, its source included. For admins only."""
    require_role(http, "admin")
    return JSONResponse((await _recorded(http, key)).to_json())


@router.post("/v1/requests/{key}/replay", openapi_extra=documented(schemas.Replay), **_GIVES_BYTES)
async def replay_request(http: fastapi.Request, key: _Key) -> Response:
    """Compiles a recorded request, with changes, as prewarming. The reply is that of a compile."""
    require_role(http, "compile")
    changes, recorded = await read_body(http, schemas.Replay), await _recorded(http, key)
    request = replayed(recorded, changes, _farm(http).roster.toolchains)
    return await _compile(http, request, None, "prewarm")


@router.post("/v1/compile/source", openapi_extra=documented(schemas.SourceBody), **_GIVES_BYTES)
async def compile_source(
    http: fastapi.Request, timeout: _Timeout = None, priority: _Priority = "launch"
) -> Response:
    """Compiles a cuTile Python kernel. The reply is lines of JSON, then the entries."""
    body = await read_body(http, schemas.SourceBody)
    return await _compile(http, SourceRequest.from_json(body.model_dump()), timeout, priority)


@router.post("/v1/compile/bytecode", openapi_extra=documented(schemas.BytecodeBody), **_GIVES_BYTES)
async def compile_bytecode(
    http: fastapi.Request, timeout: _Timeout = None, priority: _Priority = "launch"
) -> Response:
    """Assembles Tile IR bytecode. The reply is lines of JSON, then the entry."""
    body = await read_body(http, schemas.BytecodeBody)
    return await _compile(http, BytecodeRequest.from_json(body.model_dump()), timeout, priority)


@router.post("/v1/compile/nvrtc", openapi_extra=documented(schemas.NvrtcBody), **_GIVES_BYTES)
async def compile_nvrtc(http: fastapi.Request, priority: _Priority = "launch") -> Response:
    """Compiles CUDA C++. The reply is lines of JSON, then the entry."""
    body = await read_body(http, schemas.NvrtcBody)
    return await _compile(http, NvrtcRequest.from_json(body.model_dump()), None, priority)


@router.get("/v1/toolchains")
async def get_toolchains(
    http: fastapi.Request,
    frontend: str | None = None,
    assembler: str = ANY,
    nvrtc: str | None = None,
) -> schemas.Toolchains:
    """Picks the toolchain for a client that has this cuda-tile and these compilers, or "any"."""
    roster = _farm(http).roster
    await roster.refresh()
    chosen = choose_toolchain(roster.toolchains, frontend, assembler, nvrtc)
    chosen = chosen or choose_toolchain(roster.past_toolchains, frontend, assembler, nvrtc)
    offered = [_toolchain_view(toolchain) for toolchain in roster.toolchains]
    return schemas.Toolchains(chosen=chosen and _toolchain_view(chosen), offered=offered)


@router.post("/v1/reports", openapi_extra=documented(schemas.Report))
async def add_report(http: fastapi.Request) -> schemas.Status:
    """Takes a client's counts of local hits, fallbacks and their reasons."""
    report, ledger = await read_body(http, schemas.Report), _farm(http).ledger
    for outcome, times in report.outcomes.items():
        ledger.count("outcome", outcome, times)
    for reason, times in report.reasons.items():
        ledger.count("reason", reason.value, times)
    for key, times in report.uses.items():
        ledger.count_use(_job_of(http), key, times)
    return schemas.Status()


@router.get("/v1/stats")
async def get_stats(http: fastapi.Request) -> schemas.Stats:
    """Totals since the database was made, and the workers that are alive now."""
    farm = _farm(http)
    await farm.roster.refresh()
    totals = await farm.ledger.totals()
    outcomes = {outcome: totals.counts.get(("outcome", outcome), 0) for outcome in OUTCOMES}
    return schemas.Stats(
        outcomes=outcomes,
        hit_rate=hit_rate(outcomes),
        reasons={name: count for (kind, name), count in totals.counts.items() if kind == "reason"},
        frontend_runs=totals.runs.get("frontend", 0),
        assembler_runs=totals.runs.get("assembler", 0),
        nvrtc_runs=totals.runs.get("nvrtc", 0),
        failed_runs=totals.failed_runs,
        cubins=totals.cubins,
        workers=[_worker_view(worker) for worker in farm.roster.workers],
    )


@router.get("/healthz")
async def get_health() -> schemas.Status:
    """200 while this process answers."""
    return schemas.Status()


@router.get("/readyz")
async def get_readiness(http: fastapi.Request) -> schemas.Status:
    """200 once a compile can be served."""
    roster = _farm(http).roster
    await roster.refresh()
    if not roster.workers:
        raise HTTPException(503, "no worker is alive, or the queue cannot be reached")
    return schemas.Status()


async def _compile(
    http: fastapi.Request, request: Request, timeout: float | None, priority: _Priority
) -> Response:
    farm, key, is_prewarm = _farm(http), key_of(request), priority == "prewarm"

    def count(outcome: Outcome) -> None:
        if not is_prewarm:
            _count(http, key, outcome)

    if answer := await farm.store.answer(key):
        return Response(answered(answer, "hit", count), media_type=_BINARY)
    require_role(http, "compile")
    await _require_workers(farm.roster, request)
    if not farm.flights.has_room(key, is_prewarm):
        raise HTTPException(429, "the queue is full", {"Retry-After": str(_RETRY_SECONDS)})
    lines = wait_on(farm.flights.board(request, key, is_prewarm), timeout, count)
    # The header keeps nginx from holding heartbeats back.
    return StreamingResponse(lines, media_type=_BINARY, headers={"X-Accel-Buffering": "no"})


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
    if isinstance(request, SourceRequest) and not roster.serving(queue_for(request)):
        wanted = f"cuda-tile {request.frontend} on Python {request.python}"
        wanted += (
            f" with version {request.checks['version']} of the checks" if request.checks else ""
        )
        raise HTTPException(503, f"no worker has {wanted}")


async def _recorded(http: fastapi.Request, key: str) -> Request:
    if not (request := await _farm(http).ledger.request(key)):
        raise HTTPException(404, "no recorded request has this key")
    return request


def _count(http: fastapi.Request, key: str, outcome: Outcome) -> None:
    ledger = _farm(http).ledger
    ledger.count("outcome", outcome)
    ledger.count_use(_job_of(http), key)


def _job_of(http: fastapi.Request) -> str:
    return unquote(http.headers.get(JOB_HEADER, ""))[:MAX_JOB_LENGTH].replace("\0", "?")


def _farm(http: fastapi.Request) -> Farm:
    farm: Farm = http.app.state.farm
    return farm


def _toolchain_view(toolchain: Toolchain) -> schemas.ToolchainView:
    return schemas.ToolchainView(**toolchain._asdict())


def _worker_view(worker: Announcement) -> schemas.WorkerView:
    return schemas.WorkerView.model_validate_json(worker.to_bytes())
