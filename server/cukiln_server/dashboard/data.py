"""The dashboard's data. Keys open entries, so only operators see them, as in /v1/requests."""

import asyncio
from typing import Annotated, get_args

import fastapi
from fastapi import APIRouter, HTTPException, Query, Response

from cukiln_core.entries import Answer
from cukiln_core.keys import SourceKey
from cukiln_core.replies import hit_rate
from cukiln_core.values import canonical_json
from cukiln_server import figures, latency
from cukiln_server.access import require_operator
from cukiln_server.dashboard import queries
from cukiln_server.dashboard.contents import contents_of
from cukiln_server.database import Row, Totals
from cukiln_server.headers import BINARY
from cukiln_server.rollups import Facet
from cukiln_server.routes.shared import GIVES_BYTES, KeyInPath, farm_of
from cukiln_server.survey import take_survey

_MOST_VALUES = 12

router = APIRouter(prefix="/v1/dashboard", tags=["private"])  # only the page may rely on these


@router.get("/overview")
async def get_overview(http: fastapi.Request, period: queries.Period = "hour") -> Response:
    """Totals, the state of the farm, and outcomes over the last `period`."""
    farm = farm_of(http)
    survey, series, costliest = await asyncio.gather(
        take_survey(http),
        farm.ledger.read(lambda connection: queries.series(connection, period)),
        farm.ledger.read(queries.costliest),
    )
    toolchains = farm.roster.past_toolchains
    return _json(
        stats=survey.stats.model_dump(),
        saved_seconds=figures.saved_seconds(survey.totals),
        series=series,
        latency=[
            {"outcome": outcome, "requests": sum(buckets.values())}
            | {f"p{rank}": latency.percentile(buckets, rank / 100) for rank in (50, 90, 99)}
            for outcome, buckets in figures.latencies(survey.totals).items()
        ],
        breakdowns={facet: _busiest(survey.totals, facet) for facet in get_args(Facet)},
        releases={toolchain.assembler: toolchain.assembler_release for toolchain in toolchains},
        misses=survey.misses,
        costliest=costliest,
        jobs=survey.jobs,
        memory=survey.memory and survey.memory._asdict(),
    )


@router.get("/failures")
async def list_failures(http: fastapi.Request) -> Response:
    """The newest failed runs, with their logs."""
    require_operator(http)
    return _json(failures=await farm_of(http).ledger.read(queries.failures))


@router.get("/entries")
async def search_entries(
    http: fastapi.Request,
    text: Annotated[str, Query(max_length=500, pattern=r"^[^\x00]*$")] = "",
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    """Finds entries by part of a kernel's name, the start of a key, a target, a mode or a route."""
    require_operator(http)
    rows = await farm_of(http).ledger.read(lambda sql: queries.search(sql, text, offset))
    has_more = len(rows) > queries.PAGE
    return _json(entries=rows[: queries.PAGE], next=offset + queries.PAGE if has_more else None)


@router.get("/entries/{key}")
async def describe_entry(http: fastapi.Request, key: KeyInPath) -> Response:
    """One entry's facts and history. `contents` is null once the cache has lost it."""
    require_operator(http)
    ledger = farm_of(http).ledger
    if not (facts := await ledger.read(lambda connection: queries.entry(connection, key))):
        raise HTTPException(404, "no recorded request has this key")
    request, answer = await ledger.request(key), await _answer(http, key)
    hints = getattr(request, "hints", None)
    return _json(**facts, hints=hints, contents=answer and contents_of(answer))


@router.get("/entries/{key}/cubin", **GIVES_BYTES)
async def download_cubin(http: fastapi.Request, key: KeyInPath) -> Response:
    """The bare cubin. This is not counted as a hit."""
    require_operator(http)
    if not ((answer := await _answer(http, key)) and answer.cubin.cubin):
        raise HTTPException(404, "the cache has no cubin for this key")
    return Response(answer.cubin.cubin, media_type=BINARY)


async def _answer(http: fastapi.Request, key: str) -> Answer | None:
    stored = await farm_of(http).store.answer(SourceKey(key))
    return await asyncio.to_thread(Answer.from_bytes, stored, SourceKey(key)) if stored else None


def _busiest(totals: Totals, facet: Facet) -> list[Row]:
    rows: list[Row] = [
        {"value": value, "requests": sum(outcomes.values()), "hit_rate": hit_rate(outcomes)}
        for value, outcomes in figures.breakdown(totals, facet).items()
    ]
    return sorted(rows, key=lambda row: -row["requests"])[:_MOST_VALUES]


def _json(**members: object) -> Response:
    headers = {"Cache-Control": "no-store"}
    return Response(canonical_json(members), media_type="application/json", headers=headers)
