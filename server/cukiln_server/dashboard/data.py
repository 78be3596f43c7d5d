"""The dashboard's data. Keys open entries, so only operators see them, as in /v1/requests."""

import asyncio
from typing import Annotated, get_args

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_compilers.checks.report import Findings, Placement
from cukiln_core.cubin import register_counts
from cukiln_core.entries import CachedResult
from cukiln_core.keys import Key
from cukiln_core.replies import hit_rate
from cukiln_core.values import canonical_json
from cukiln_server.api.components import GIVES_BYTES, KeyInPath, components_of
from cukiln_server.auth.token_cache import require_operator, require_trusted
from cukiln_server.dashboard import queries
from cukiln_server.db import latency, runs
from cukiln_server.db.requests import find_request
from cukiln_server.db.rollups import Facet, Totals
from cukiln_server.db.tables import Row
from cukiln_server.headers import BINARY
from cukiln_store.shared_cache import read_result

_MAX_VALUES = 12

router = APIRouter(prefix="/v1/dashboard", tags=["private"])  # only the page may rely on these


@router.get("/overview")
async def get_overview(http: fastapi.Request, period: queries.Period = "hour") -> Response:
    """Totals, the state of the farm, and outcomes over the last `period`."""
    require_trusted(http, "read")  # it names other jobs and their kernels
    components = components_of(http)
    snapshot, series, costliest = await asyncio.gather(
        components.snapshots.take(),
        components.write_buffer.read(queries.series, period),
        components.write_buffer.read(queries.costliest),
    )
    toolchains = components.catalog.all()
    return _json(
        stats=snapshot.stats.model_dump(),
        saved_seconds=snapshot.totals.saved_seconds,
        series=series,
        latency=[
            {"outcome": outcome, "requests": sum(buckets.values())}
            | {f"p{rank}": latency.percentile(buckets, rank / 100) for rank in (50, 90, 99)}
            for outcome, buckets in snapshot.totals.latencies().items()
        ],
        breakdowns={facet: _busiest(snapshot.totals, facet) for facet in get_args(Facet)},
        releases={toolchain.assembler: toolchain.assembler_release for toolchain in toolchains},
        misses=snapshot.misses,
        costliest=costliest,
        jobs=snapshot.jobs,
        memory=snapshot.memory and snapshot.memory._asdict(),
    )


@router.get("/failures")
async def list_failures(http: fastapi.Request) -> Response:
    """The newest failed runs, with their logs."""
    require_operator(http)
    return _json(
        failures=await components_of(http).write_buffer.read(runs.failures, queries.LISTED)
    )


@router.get("/entries")
async def search_entries(
    http: fastapi.Request,
    text: Annotated[str, Query(max_length=500, pattern=r"^[^\x00]*$")] = "",
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    """Finds entries by part of a kernel's name, the start of a key, a target, a mode or a route."""
    require_operator(http)
    rows = await components_of(http).write_buffer.read(queries.search, text, offset)
    has_more = len(rows) > queries.PAGE
    return _json(entries=rows[: queries.PAGE], next=offset + queries.PAGE if has_more else None)


@router.get("/entries/{key}")
async def describe_entry(http: fastapi.Request, key: KeyInPath) -> Response:
    """One entry's facts and history. `contents` is null once the cache has lost it."""
    require_operator(http)
    write_buffer = components_of(http).write_buffer
    if not (facts := await write_buffer.read(queries.entry, key)):
        raise HTTPException(404, "no recorded request has this key")
    request, cached = await write_buffer.read(find_request, key), await _result(http, key)
    hints = getattr(request, "hints", None)
    return _json(**facts, hints=hints, contents=cached and _contents_of(cached))


@router.get("/entries/{key}/cubin", **GIVES_BYTES)
async def download_cubin(http: fastapi.Request, key: KeyInPath) -> Response:
    """The bare cubin. This is not counted as a hit."""
    require_operator(http)
    if not ((cached := await _result(http, key)) and cached.cubin.cubin):
        raise HTTPException(404, "the cache has no cubin for this key")
    return Response(cached.cubin.cubin, media_type=BINARY)


async def _result(http: fastapi.Request, key: Key) -> CachedResult | None:
    stored = await read_result(components_of(http).cache, key)
    return await asyncio.to_thread(CachedResult.from_bytes, stored, key) if stored else None


def _contents_of(cached: CachedResult) -> Row:
    source, cubin = cached.source, cached.cubin
    findings = source.findings if source else None
    reports = [Findings.from_json(found, {}).report for found in findings or ()]
    return {
        "flags": cubin.flags,
        "log": cubin.log,
        "registers": max(register_counts(cubin.cubin), default=None),
        "load_check": cubin.load_check,
        "checks": [
            {name: getattr(report, name) for name in get_args(Placement)} for report in reports
        ],
        "bytecode_bytes": len(source.bytecode) if source else None,
        "stored_bytes": len(cached.to_bytes()),
    }


def _busiest(totals: Totals, facet: Facet) -> list[Row]:
    rows: list[Row] = [
        {"value": value, "requests": sum(outcomes.values()), "hit_rate": hit_rate(outcomes)}
        for value, outcomes in totals.breakdown(facet).items()
    ]
    return sorted(rows, key=lambda row: -row["requests"])[:_MAX_VALUES]


def _json(**members: object) -> Response:
    headers = {"Cache-Control": "no-store"}
    return Response(canonical_json(members), media_type="application/json", headers=headers)
