"""The routes that say what the farm has, and how it is doing."""

import fastapi
from fastapi import APIRouter, HTTPException, Response
from redis.exceptions import RedisError

from cukiln_core.reasons import Reason
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_server import schemas
from cukiln_server.bodies import documented, read_body
from cukiln_server.counting import job_of
from cukiln_server.figures import stats_of
from cukiln_server.routes.shared import KeyInPath, farm_of

router = APIRouter()


@router.get("/v1/toolchains")
async def get_toolchains(
    http: fastapi.Request,
    frontend: str | None = None,
    assembler: str = ANY,
    nvrtc: str | None = None,
) -> schemas.Toolchains:
    """Picks the toolchain for a client that has this cuda-tile and these compilers, or "any"."""
    roster = farm_of(http).roster
    await roster.refresh()
    chosen = choose_toolchain(roster.toolchains, frontend, assembler, nvrtc)
    chosen = chosen or choose_toolchain(roster.past_toolchains, frontend, assembler, nvrtc)
    offered = [_toolchain_view(toolchain) for toolchain in roster.toolchains]
    return schemas.Toolchains(
        chosen=chosen and _toolchain_view(chosen),
        offered=offered,
        purge_epoch=farm_of(http).purges.epoch,
    )


@router.get("/v1/identities/{stamp}")
async def get_identity(http: fastapi.Request, stamp: KeyInPath) -> schemas.Identity:
    """A compiler's identity, by the hash of its files' paths, inodes, sizes and times."""
    return schemas.Identity(identity=farm_of(http).roster.identity(stamp))


@router.get("/v1/toolkit-includes/{nvrtc}")
async def get_toolkit_includes(http: fastapi.Request, nvrtc: KeyInPath) -> Response:
    """What each header of this NVRTC's toolkit includes, for a client that has no copy of them."""
    try:
        published = await farm_of(http).roster.toolkit_includes(nvrtc)
    except RedisError:
        raise HTTPException(503, "the queue cannot be reached") from None
    if not published:
        raise HTTPException(404, "no worker has published the headers of this NVRTC")
    return Response(published, media_type="application/json")


@router.post("/v1/reports", openapi_extra=documented(schemas.Report))
async def add_report(http: fastapi.Request) -> schemas.Status:
    """Takes a client's counts of local hits, fallbacks and their reasons."""
    report, ledger = await read_body(http, schemas.Report), farm_of(http).ledger
    job = job_of(http.scope)
    for outcome, times in report.outcomes.items():
        ledger.count("outcome", outcome, times)
        keyless = times - (sum(report.uses.values()) if outcome == "local_hit" else 0)
        if keyless > 0:
            ledger.count_served(outcome, job, "", keyless)
    for reason in report.reasons.keys() & {known.value for known in Reason}:
        ledger.count("reason", reason, report.reasons[reason])
    for key, times in report.uses.items():
        ledger.count_use(job, key, times)
        ledger.count_served("local_hit", job, key, times)
    return schemas.Status()


@router.get("/v1/stats")
async def get_stats(http: fastapi.Request) -> schemas.Stats:
    """Totals over all that the database holds, and the workers that are alive now."""
    farm = farm_of(http)
    await farm.roster.refresh()
    return stats_of(await farm.ledger.totals(), farm.roster.workers)


@router.get("/healthz")
async def get_health() -> schemas.Status:
    """200 while this process answers."""
    return schemas.Status()


@router.get("/readyz")
async def get_readiness(http: fastapi.Request) -> schemas.Status:
    """200 once a compile can be served."""
    roster = farm_of(http).roster
    await roster.refresh()
    if not roster.workers:
        raise HTTPException(503, "no worker is alive, or the queue cannot be reached")
    if not any(worker.is_ready for worker in roster.workers):
        raise HTTPException(503, "no worker can start a job")
    return schemas.Status()


def _toolchain_view(toolchain: Toolchain) -> schemas.ToolchainView:
    return schemas.ToolchainView(**toolchain._asdict())
