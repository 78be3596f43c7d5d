"""The routes behind `cukiln export`, `verify` and `purge`."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Annotated

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_core.jobs import queue_for
from cukiln_core.keys import key_of
from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import NvrtcRequest, Request, SourceRequest
from cukiln_core.toolchains import Toolchain
from cukiln_server.access import require_operator
from cukiln_server.bodies import documented, read_body
from cukiln_server.routes.records import recorded_request
from cukiln_server.routes.shared import GIVES_BYTES, KeyInPath, farm_of, streamed
from cukiln_server.schemas import ToolchainView
from cukiln_server.upkeep_schemas import Exported, PurgeBody, Purged, PurgedSince, Sampled
from cukiln_server.verifying import Stage, second_stage, verify
from cukiln_store.store import StoreError

router = APIRouter()


@router.get("/v1/requests/{key}/export")
async def export_request(http: fastapi.Request, key: KeyInPath) -> Exported:
    """What a bundle needs beside the entries: the request, source included, and its toolchains."""
    require_operator(http)
    request, known = await recorded_request(http, key), farm_of(http).roster.past_toolchains
    fitting = [ToolchainView(**each._asdict()) for each in known if _fits(each, request)]
    return Exported(route=request.route, request=request.to_json(), toolchains=fitting)


@router.get("/v1/sample")
async def get_sample(
    http: fastapi.Request, limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 20
) -> list[Sampled]:
    """Recorded requests whose entries are stored, at random."""
    require_operator(http)
    farm = farm_of(http)
    await farm.ledger.flush()
    drawn = await asyncio.to_thread(farm.purges.record.shuffled, MAX_LISTED)
    with _needing_redis():
        firsts = await farm.store.holds([each.key for each in drawn])
        lasts = await farm.store.holds([each.bytecode_key for each in drawn])
    stored = [each for each, *held in zip(drawn, firsts, lasts, strict=True) if all(held)]
    return [Sampled(key=each.key, kernel=each.kernel) for each in stored[:limit]]


@router.post("/v1/requests/{key}/verify", **GIVES_BYTES)
async def verify_request(http: fastapi.Request, key: KeyInPath) -> Response:
    """Builds its entries again. The reply is lines of JSON, then a list of what differs."""
    require_operator(http)
    farm = farm_of(http)
    stages: list[Stage] = []
    request: Request | None = await recorded_request(http, key)
    while request:
        if not (stored := await farm.store.entry(key_of(request))):
            raise HTTPException(404, "its entry is not stored")
        if not farm.roster.serving(queue_for(request)):
            raise HTTPException(409, "no worker has its toolchain")
        stages.append((request, stored.entry))
        request = second_stage(request, stored.entry)
    lines = verify(farm.jobs, stages)
    return streamed(lines)


@router.post("/v1/purges", openapi_extra=documented(PurgeBody))
async def add_purge(http: fastapi.Request) -> Purged:
    """Removes entries from Redis, from every server's memory, and from clients' local caches."""
    require_operator(http)
    farm, wanted = farm_of(http), await read_body(http, PurgeBody)
    await farm.ledger.flush()
    with _needing_redis():
        return await farm.purges.purge(wanted)


@router.get("/v1/purges")
async def get_purges(http: fastapi.Request, since: str = "") -> PurgedSince:
    """The keys purged after the epoch that a client last saw in /v1/toolchains."""
    return farm_of(http).purges.since(since)


def _fits(toolchain: Toolchain, request: Request) -> bool:
    if isinstance(request, SourceRequest):
        frontend = request.frontend, request.python
        if (toolchain.frontend, toolchain.python) != frontend:
            return False
    compiler = toolchain.nvrtc if isinstance(request, NvrtcRequest) else toolchain.assembler
    return compiler == request.assembly.assembler


@contextlib.contextmanager
def _needing_redis() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise HTTPException(503, "the cache's Redis cannot be reached") from None
