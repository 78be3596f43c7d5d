"""The endpoints behind `cukiln export`, `verify` and `purge`."""

from typing import Annotated

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_compilers.all_compilers import BY_ROUTE, compiler_of, queue_for
from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import Request, key_of
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.components import GIVES_BYTES, KeyInPath, components_of, streamed
from cukiln_server.api.endpoints.records import recorded_request
from cukiln_server.auth.token_cache import require_operator
from cukiln_server.db.requests import shuffled, was_uploaded
from cukiln_server.maintenance.verify import find_copies, verify
from cukiln_server.schemas import Exported, PurgeBody, Purged, PurgedSince, Sampled

router = APIRouter()


@router.get("/v1/requests/{key}/export")
async def export_request(http: fastapi.Request, key: KeyInPath) -> Exported:
    """What a bundle needs beside the entries: the request, source included, and its toolchains."""
    require_operator(http)
    request, known = await recorded_request(http, key), components_of(http).catalog.all()
    compiler = compiler_of(request)
    fitting = [each for each in known if compiler.fits(each, request)]
    if await components_of(http).write_buffer.read(was_uploaded, key):
        fitting.append(compiler.toolchain_of(request))  # a worker's may have another frontend
    toolchains = [each.to_json() for each in fitting]
    return Exported(route=request.route, request=request.to_json(), toolchains=toolchains)


@router.get("/v1/sample")
async def get_sample(
    http: fastapi.Request, limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 20
) -> list[Sampled]:
    """Recorded requests whose entries are stored and can be verified, at random."""
    require_operator(http)
    components = components_of(http)
    routes = [route for route, compiler in BY_ROUTE.items() if compiler.can_be_verified]
    drawn = await components.write_buffer.read(shuffled, routes, MAX_LISTED)
    firsts = await components.cache.holds([each.key for each in drawn])
    lasts = await components.cache.holds([each.bytecode_key for each in drawn])
    stored = [each for each, *held in zip(drawn, firsts, lasts, strict=True) if all(held)]
    return [Sampled(key=each.key, kernel=each.kernel) for each in stored[:limit]]


@router.post("/v1/requests/{key}/verify", **GIVES_BYTES)
async def verify_request(http: fastapi.Request, key: KeyInPath) -> Response:
    """Builds its entries again, and repairs damaged copies.

    The reply is lines of JSON, then a list of the parts that differ and of the repairs.
    """
    require_operator(http)
    components, first = components_of(http), await recorded_request(http, key)
    can_build, is_damaged = compiler_of(first).can_be_verified, False
    request: Request | None = first
    while request:
        whole, damaged = await find_copies(components.cache, key_of(request))
        if not (whole or damaged):
            raise HTTPException(404, "its entry is not stored")
        if (compiler := compiler_of(request)).has_workers:
            can_build &= bool(components.registry.slots(queue_for(request)))
        is_damaged |= bool(damaged)
        request = compiler.next_request(request, whole[0].entry) if whole else None
    if not (can_build or is_damaged):
        raise HTTPException(409, "no worker has its toolchain")
    return streamed(verify(components.jobs, components.cache, first, can_build))


@router.post("/v1/purges", openapi_extra=documented(PurgeBody))
async def add_purge(http: fastapi.Request) -> Purged:
    """Removes entries from every tier and every server, and from clients' local caches."""
    require_operator(http)
    return await components_of(http).purges.purge(await read_body(http, PurgeBody))


@router.get("/v1/purges")
async def get_purges(http: fastapi.Request, since: str = "") -> PurgedSince:
    """What was purged after the epoch that a client last saw in /v1/toolchains."""
    return components_of(http).purges.since(since)
