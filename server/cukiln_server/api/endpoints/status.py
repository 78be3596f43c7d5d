"""The endpoints that say how the farm is doing."""

import asyncio
import contextlib
import time
from collections import Counter

import fastapi
from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy.exc import SQLAlchemyError

from cukiln_compilers.all_compilers import REASONS
from cukiln_core.limits import SILENCE_SECONDS
from cukiln_core.replies import Failure
from cukiln_server import schemas
from cukiln_server.api.bodies import documented, read_body
from cukiln_server.api.components import TextInQuery, components_of
from cukiln_server.api.hits import adds_uses, owner_of
from cukiln_server.auth.token_cache import is_operator, needs_no_worker
from cukiln_server.db.program_runs import add_run
from cukiln_server.db.requests import uploads_by_writer
from cukiln_server.db.rollups import lifetime_totals, totals
from cukiln_server.db.tables import Facets, packed, storable
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.usage import of_job
from cukiln_server.db.working_sets import Reported
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.headers import job_label_of
from cukiln_server.stats.prometheus import as_prometheus_text
from cukiln_server.stats.totals import job_stats_of, stats_of

_REASONS = {known.value for known in REASONS}

router = APIRouter()


@router.post("/v1/reports", openapi_extra=documented(schemas.Report))
async def add_report(http: fastapi.Request) -> schemas.Status:
    """Takes what a client saw and the server could not, such as local hits and fallbacks."""
    report, components = await read_body(http, schemas.Report), components_of(http)
    write_buffer, job = components.write_buffer, job_label_of(http.scope)
    for outcome, times in report.outcomes.items():
        write_buffer.count("outcome", outcome, times)
    _count_fallbacks(write_buffer, report, job)
    for each in report.failures:
        reason = each.reason if each.reason in _REASONS else ""
        write_buffer.record_failure(
            job, _facets_of(each), Failure("program", each.log), reason=reason
        )
    if (keyless := report.outcomes.get("local_hit", 0) - sum(report.uses.values())) > 0:
        write_buffer.count_served("local_hit", job, "", keyless)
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


def _count_fallbacks(write_buffer: WriteBuffer, report: schemas.Report, job: str) -> None:
    """Counts the reasons too. What the report does not describe is known only by its job."""
    reasons = Counter({name: n for name, n in report.reasons.items() if name in _REASONS})
    for reason, times in reasons.items():
        write_buffer.count("reason", reason, times)
    others = report.outcomes.get("fallback", 0)
    for each in report.fallbacks:
        if 0 < each.count <= min(others, reasons[each.reason]):
            facets = _facets_of(each)
            write_buffer.record_fallbacks(job, facets, each.reason, each.count)
            write_buffer.count_for("reason", each.reason, job, facets, each.count)
            write_buffer.count_built(job, facets, each.seconds)
            others -= each.count
            reasons[each.reason] -= each.count
    if others:
        write_buffer.record_fallbacks(job, Facets(), "the client did not describe it", others)
    for reason, times in (+reasons).items():
        write_buffer.count_for("reason", reason, job, times=times)


def _facets_of(about: schemas.KernelBody) -> Facets:
    return Facets(*(storable(getattr(about, name)) for name in Facets._fields))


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
    read = components.write_buffer.read
    uploaders = await read(uploads_by_writer) if is_operator(http) else {}
    return stats_of(await read(totals), uploaders, components.registry)


@router.get("/v1/job-stats")
async def get_job_stats(http: fastapi.Request, job: TextInQuery = None) -> schemas.JobStats:
    """Totals of one CUKILN_JOB, over all that the database holds."""
    label = job or ""
    is_allowed = label.startswith(http.user.job_prefix or "")
    if not (is_allowed and (found := await components_of(http).write_buffer.read(of_job, label))):
        raise HTTPException(404, f"no such job: nothing is recorded under the label {label!r}")
    return job_stats_of(*found)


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
