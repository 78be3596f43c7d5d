"""The routes on recorded requests."""

from typing import Annotated

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import JSONResponse

from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import Request
from cukiln_server import schemas
from cukiln_server.access import require_operator, require_role
from cukiln_server.bodies import documented, read_body
from cukiln_server.replays import replayed
from cukiln_server.routes.compiling import serve_compile
from cukiln_server.routes.shared import GIVES_BYTES, KeyInPath, farm_of

router = APIRouter()


@router.get("/v1/requests")
async def list_requests(
    http: fastapi.Request,
    job: Annotated[str | None, Query(pattern=r"^[^\x00]*$")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
) -> list[schemas.Recorded]:
    """The most used of the recorded requests: of one CUKILN_JOB, or of all."""
    require_operator(http)
    return [schemas.Recorded(**row) for row in await farm_of(http).ledger.most_used(job, limit)]


@router.get("/v1/requests/{key}")
async def get_request(http: fastapi.Request, key: KeyInPath) -> Response:
    """The recorded request with this key, its source included. For admins only."""
    require_role(http, "admin")
    return JSONResponse((await recorded_request(http, key)).to_json())


@router.post("/v1/requests/{key}/replay", openapi_extra=documented(schemas.Replay), **GIVES_BYTES)
async def replay_request(http: fastapi.Request, key: KeyInPath) -> Response:
    """Compiles a recorded request, with changes, as prewarming. The reply is that of a compile."""
    require_operator(http)
    changes, recorded = await read_body(http, schemas.Replay), await recorded_request(http, key)
    request = replayed(recorded, changes, farm_of(http).roster.toolchains)
    return await serve_compile(http, request, None, "prewarm")


async def recorded_request(http: fastapi.Request, key: str) -> Request:
    if not (request := await farm_of(http).ledger.request(key)):
        raise HTTPException(404, "no recorded request has this key")
    return request
