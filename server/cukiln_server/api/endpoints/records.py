"""The endpoints on recorded requests and their misses."""

import contextlib
from typing import Annotated

import fastapi
from fastapi import APIRouter, HTTPException, Path, Query, Response
from fastapi.responses import JSONResponse

from cukiln_compilers.all_compilers import BY_ROUTE, compiler_of
from cukiln_core.errors import CacheError
from cukiln_core.limits import MAX_LISTED
from cukiln_core.mode import MODES
from cukiln_core.requests import Request
from cukiln_server import schemas
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.compile_call import CallOptions, CompileCall
from cukiln_server.api.components import GIVES_BYTES, KeyInPath, TextInQuery, components_of
from cukiln_server.auth.token_cache import is_operator, require_operator, require_role
from cukiln_server.db.misses import churn_of, newest, of_run, with_diffs
from cukiln_server.db.program_runs import find_run
from cukiln_server.db.requests import find_request, most_used, was_uploaded
from cukiln_server.db.tables import Row
from cukiln_server.schemas import Misses
from cukiln_server.storage.entry_cache import EntryCache
from cukiln_store.store import StoreError

_MAX_KEYS = 200

router = APIRouter()


@router.get("/v1/requests")
async def list_requests(
    http: fastapi.Request,
    job: TextInQuery = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
) -> list[schemas.Recorded]:
    """The most used of the recorded requests: of one CUKILN_JOB, or of all."""
    require_operator(http)
    rows = await components_of(http).write_buffer.read(most_used, job, limit)
    return [schemas.Recorded(**row) for row in await _obtainable(components_of(http).cache, rows)]


async def _obtainable(cache: EntryCache, rows: list[Row]) -> list[Row]:
    """Drops the rows that are gone for good, and puts a second stage in a lost first's place."""
    firsts, lost = [row for row in rows if not BY_ROUTE[row["route"]].has_workers], set()
    with contextlib.suppress(StoreError):
        for row, is_held in zip(firsts, await cache.holds([r["key"] for r in firsts]), strict=True):
            if not is_held and (second := BY_ROUTE[row["route"]].next_stage):
                row.update(key=row["bytecode_key"], route=second.route)
            elif not is_held:
                lost.add(row["key"])
    return [*{row["key"]: row for row in rows if row["key"] not in lost}.values()]


@router.get("/v1/requests/{key}")
async def get_request(http: fastapi.Request, key: KeyInPath) -> Response:
    """The recorded request with this key, its source included."""
    require_operator(http)
    return JSONResponse((await recorded_request(http, key)).to_json())


@router.post("/v1/requests/{key}/replay", openapi_extra=documented(schemas.Replay), **GIVES_BYTES)
async def replay_request(http: fastapi.Request, key: KeyInPath) -> Response:
    """Compiles a recorded request, with changes, as prewarming. The reply is that of a compile."""
    require_operator(http)
    changes, request = await read_body(http, schemas.Replay), await recorded_request(http, key)
    compiler = compiler_of(request)
    if changes.target and changes.target != request.assembly.target:
        request = compiler.with_target(request, changes.target)
    if changes.mode and MODES[changes.mode] != request.assembly.mode:
        request = compiler.with_mode(request, MODES[changes.mode])
    if changes.new_toolchain:
        request = compiler.with_newest(request, components_of(http).registry.default_toolchains)
    try:
        return await CompileCall(http, request, CallOptions(is_prewarm=True)).answer()
    except CacheError as error:
        if await components_of(http).write_buffer.read(was_uploaded, key):
            raise HTTPException(409, f"a client uploaded it, and {error.detail}") from None
        raise


@router.get("/v1/misses")
async def get_misses(
    http: fastapi.Request,
    key: Annotated[
        list[schemas.KeyStart],
        Query(default_factory=list, max_length=_MAX_KEYS, description="A key, or its start"),
    ],
    kernel: TextInQuery = None,
    job: TextInQuery = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
    diffs: Annotated[
        bool, Query(description="Add changed lines, for those who may read source")
    ] = False,
) -> Misses:
    """The newest requests that were not hits, each with its reason."""
    require_role(http, "compile")  # a reason quotes names and constants of the source
    wanted = key, kernel, job, limit, http.user.job_prefix
    found = await components_of(http).write_buffer.read(newest, *wanted)
    if diffs and is_operator(http):
        await components_of(http).write_buffer.read(with_diffs, found["misses"])
    return Misses(**found)


@router.get("/v1/runs/{run_id}/misses")
async def get_misses_of_run(
    http: fastapi.Request, run_id: Annotated[schemas.Label, Path()]
) -> Misses:
    """Why each key that one `cukiln run` has had compiled was missing, the earliest first."""
    require_role(http, "compile")
    read = components_of(http).write_buffer.read
    if not (
        (run := await read(find_run, run_id)) and run["job"].startswith(http.user.job_prefix or "")
    ):
        raise HTTPException(404, "no run has this id")
    found = sorted((await read(of_run, run)).values(), key=lambda miss: miss["created_at"])
    churn = churn_of([miss for miss in found if miss["kind"] == "constant"])
    return Misses.model_validate({"misses": found, "churn": churn})


async def recorded_request(http: fastapi.Request, key: str) -> Request:
    if not (request := await components_of(http).write_buffer.read(find_request, key)):
        raise HTTPException(404, "no recorded request has this key")
    return request
