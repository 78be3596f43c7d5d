"""The endpoints by which a client keeps its lease, and hands in what it has built."""

import time
import uuid
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, HTTPException, Query

from cukiln_compilers.all_compilers import UPLOADABLE, compiler_of
from cukiln_compilers.compiler import Compiler
from cukiln_core.entries import IntermediateEntry, OutputEntry
from cukiln_core.jobs import JobEvent
from cukiln_core.limits import RENEWAL_SECONDS
from cukiln_core.requests import Request
from cukiln_server import schemas
from cukiln_server.api.bodies import (
    documented,
    parse_upload,
    read_body,
    receive_upload,
)
from cukiln_server.api.components import KeyInPath, VariablesInQuery, components_of
from cukiln_server.api.hits import count_result
from cukiln_server.auth.token_cache import require_unrevoked, require_writer
from cukiln_server.db.misses import Miss
from cukiln_server.db.requests import facets_of
from cukiln_server.headers import BINARY, job_label_of
from cukiln_store.shared_cache import Stored, read_entry
from cukiln_store.store import StoreError

_Lease = Annotated[str, Query(max_length=200, description="Kept alive while the body arrives")]
_BODY = {"requestBody": {"required": True, "content": {BINARY: {}}}}

router = APIRouter()


@router.post("/v1/leases/{key}", openapi_extra=documented(schemas.LeaseBody))
async def renew_lease(http: fastapi.Request, key: KeyInPath) -> schemas.Status:
    """Renews or releases a lease. It does nothing if the key's lease has another id, or is over."""
    require_writer(http)
    body, leases = await read_body(http, schemas.LeaseBody), components_of(http).leases
    await (leases.release if body.release else leases.renew)(key, body.lease)
    return schemas.Status()


def _add_endpoint(compiler: Compiler[Any]) -> None:
    @router.post(
        f"/v1/uploads/{compiler.route}",
        name=f"upload_{compiler.route}",
        description=f"Stores what {compiler.program} made, unless the key has an entry. "
        "The body is the request as one line of JSON, and then the entry.",
        openapi_extra=_BODY,
    )
    async def upload(
        http: fastapi.Request, lease: _Lease = "", mode_set_by: VariablesInQuery = ""
    ) -> schemas.Uploaded:
        writer, leases = require_writer(http), components_of(http).leases
        heard_at = time.monotonic()

        def hear() -> None:
            nonlocal heard_at
            heard_at = time.monotonic()

        # A holder that freezes in the middle of its body must lose the lease like any other.
        with leases.kept_alive(lease, lambda: time.monotonic() - heard_at < RENEWAL_SECONDS):
            body = await receive_upload(http, hear)
        with leases.kept_alive(lease, lambda: True):
            request, sent = await parse_upload(body, compiler, writer)
            require_unrevoked(http)
            if isinstance(sent.entry, IntermediateEntry):
                is_new = await _add_first_stage(http, request, sent)
            elif compiler.is_piece(request):
                return schemas.Uploaded(stored=await _add_piece(http, request, sent))
            else:
                is_new = await _add_last_stage(http, request, sent, lease, mode_set_by)
        if is_new:
            components_of(http).write_buffer.count("upload", compiler.route)
        return schemas.Uploaded(stored=is_new)


for _compiler in UPLOADABLE:
    _add_endpoint(_compiler)


async def _add_last_stage(
    http: fastapi.Request, request: Request, sent: Stored, lease: str, mode_set_by: str
) -> bool:
    components, key, asked_at = components_of(http), sent.entry.key, time.time()
    try:
        standing = await components.cache.add(sent)
    except StoreError:
        await components.leases.release(key, lease)
        raise
    await components.leases.end(key)
    write_buffer, seconds, is_new = components.write_buffer, sent.entry.seconds, standing is sent
    stage, writer = compiler_of(request).stage, str(sent.entry.writer)
    write_buffer.record_run(JobEvent(key, stage, writer, uuid.uuid4().hex, seconds))
    if standing and isinstance(standing.entry, OutputEntry):
        write_buffer.record_request(request, standing.entry, standing.entry)
    job, facets = job_label_of(http.scope), facets_of(request)
    write_buffer.count_built(job, facets, seconds)
    miss = Miss("compiled" if is_new else "joined", facets, job, key, asked_at=asked_at)
    count_result(components, http.scope, key, miss._replace(mode_set_by=mode_set_by), seconds)
    return is_new


async def _add_piece(http: fastapi.Request, request: Request, sent: Stored) -> bool:
    """Stores a piece of a large output, and says whether it is new.

    It is recorded, so that it can be exported and purged, and counts as nothing.
    """
    standing = await components_of(http).cache.add(sent)
    if standing and isinstance(standing.entry, OutputEntry):
        components_of(http).write_buffer.record_request(request, standing.entry, standing.entry)
    return standing is sent


async def _add_first_stage(http: fastapi.Request, request: Request, sent: Stored) -> bool:
    """Stores a frontend's entry, and says whether it is new.

    It is no outcome and no miss, since its second stage has been counted.
    """
    components = components_of(http)
    assert isinstance(sent.entry, IntermediateEntry)
    final = await read_entry(components.cache, sent.entry.next_key)
    if not (final and isinstance(final.entry, OutputEntry)):
        raise HTTPException(409, "the entry of the next stage is not stored")
    standing = await components.cache.add(sent)
    if standing and getattr(standing.entry, "next_key", None) == final.entry.key:
        components.write_buffer.record_request(request, standing.entry, final.entry)
    components.write_buffer.count_use(job := job_label_of(http.scope), sent.entry.key)
    components.write_buffer.count_built(job, facets_of(request), sent.entry.seconds)
    return standing is sent
