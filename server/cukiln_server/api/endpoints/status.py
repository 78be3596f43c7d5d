"""The endpoints that say how the farm is doing."""

import asyncio
import contextlib
import time

import fastapi
from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy.exc import SQLAlchemyError

from cukiln_compilers.all_compilers import REASONS
from cukiln_core.limits import SILENCE_SECONDS
from cukiln_server import schemas
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.components import components_of
from cukiln_server.api.hits import adds_uses, owner_of
from cukiln_server.auth.token_cache import needs_no_worker
from cukiln_server.db.program_runs import add_run
from cukiln_server.db.rollups import lifetime_totals, totals
from cukiln_server.db.tables import packed
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.working_sets import Reported
from cukiln_server.headers import job_label_of
from cukiln_server.stats.prometheus import as_prometheus_text
from cukiln_server.stats.totals import stats_of

router = APIRouter()


@router.post("/v1/reports", openapi_extra=documented(schemas.Report))
async def add_report(http: fastapi.Request) -> schemas.Status:
    """Takes what a client saw and the server could not, such as local hits and fallbacks."""
    report, components = await read_body(http, schemas.Report), components_of(http)
    write_buffer, job = components.write_buffer, job_label_of(http.scope)
    for outcome, times in report.outcomes.items():
        write_buffer.count("outcome", outcome, times)
        keyless = times - (sum(report.uses.values()) if outcome == "local_hit" else 0)
        if keyless > 0:
            write_buffer.count_served(outcome, job, "", keyless)
    for reason in report.reasons.keys() & {known.value for known in REASONS}:
        write_buffer.count("reason", reason, report.reasons[reason])
        write_buffer.count_for("reason", reason, job, times=report.reasons[reason])
    for failure in report.failures:
        about = failure.model_dump(exclude={"log"}) | {"stage": "frontend"}
        write_buffer.record_failure(about, job, failure.log)
    for key, times in report.uses.items():
        write_buffer.count_served("local_hit", job, key, times)
    for key, times in report.prefetched.items():
        write_buffer.count("outcome", "hit", times)
        write_buffer.count_served("hit", job, key, times)
    components.cache.count_uses([*report.uses, *report.prefetched, *report.also_used])
    if adds_uses(components, http.scope):
        for key, times in (
            *report.uses.items(),
            *report.prefetched.items(),
            *report.also_used.items(),
            *report.tuning.items(),
        ):
            write_buffer.count_use(job, key, times)
    if used := report.working_set:
        keys = map(packed, (used.entry_keys, used.tuning_keys))
        write_buffer.record_working_set(Reported(owner_of(http, used.program), used.variant, *keys))
    return schemas.Status()


@router.post("/v1/runs", openapi_extra=documented(schemas.RunBody))
async def add_program_run(http: fastapi.Request) -> schemas.RunView:
    """Keeps what became of the compiles of one `cukiln run`, for its page on the dashboard."""
    run, components = await read_body(http, schemas.RunBody), components_of(http)
    job, is_trusted = job_label_of(http.scope), adds_uses(components, http.scope)
    run_id = await in_sql_thread(
        components.database.run, add_run, run, job, is_trusted, time.time()
    )
    return schemas.RunView(id=run_id)


@router.get("/v1/stats")
async def get_stats(http: fastapi.Request) -> schemas.Stats:
    """Totals over all that the database holds, and the workers that are alive now."""
    components = components_of(http)
    await components.registry.refresh()
    return stats_of(await components.write_buffer.read(totals), components.registry)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(http: fastapi.Request) -> Response:
    """The whole farm's figures, for Prometheus."""
    components, counted = components_of(http), None
    if (health := await components.health.take()).is_up["sql"]:
        with contextlib.suppress(SQLAlchemyError, TimeoutError):
            async with asyncio.timeout(SILENCE_SECONDS):
                counted = await asyncio.shield(components.write_buffer.read(lifetime_totals))
    return Response(as_prometheus_text(health, counted), media_type=CONTENT_TYPE_LATEST)


@router.get("/healthz")
async def get_health() -> schemas.Status:
    """200 while this process answers."""
    return schemas.Status()


@router.get("/readyz")
async def get_readiness(http: fastapi.Request) -> schemas.Status:
    """200 once a miss can be built and stored: by a worker, or with none by a client's upload."""
    registry = components_of(http).registry
    await registry.refresh()
    if not registry.workers and needs_no_worker(http):
        if not await components_of(http).health.does_redis_answer():
            raise HTTPException(503, "no worker is alive, and no upload can be taken without Redis")
        return schemas.Status()
    if not registry.workers:
        raise HTTPException(503, "no worker is alive, or the queue cannot be reached")
    if not any(worker.is_ready for worker in registry.workers):
        raise HTTPException(503, "no worker can start a job")
    return schemas.Status()
