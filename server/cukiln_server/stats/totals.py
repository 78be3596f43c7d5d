"""The farm's totals, as /v1/stats gives them."""

from collections import Counter

from cukiln_compilers.all_compilers import STAGES
from cukiln_core.jobs import Heartbeat
from cukiln_core.replies import OUTCOMES, hit_rate
from cukiln_server import schemas
from cukiln_server.db.rollups import MICROSECONDS, Totals
from cukiln_server.scheduler.worker_registry import WorkerRegistry


def stats_of(sums: Totals, uploaders: dict[str, int], registry: WorkerRegistry) -> schemas.Stats:
    outcomes = {outcome: sums.counts.get(("outcome", outcome), 0) for outcome in OUTCOMES}
    return schemas.Stats(
        outcomes=outcomes,
        hit_rate=hit_rate(outcomes),
        reasons=sums.named("reason"),
        failed_runs=sums.failed_runs,
        cubins=sums.cubins,
        uploads=sum(sums.named("upload").values()),
        uploaders=uploaders,
        workers=[*map(_view_of, registry.workers)],
        mismatched_workers=registry.mismatched,
        **{f"{stage}_runs": sums.runs.get(stage, 0) for stage in STAGES},
    )


def job_stats_of(figures: Counter[str], reasons: dict[str, int]) -> schemas.JobStats:
    outcomes = {outcome: figures[outcome] for outcome in OUTCOMES}
    return schemas.JobStats(
        outcomes=outcomes,
        hit_rate=hit_rate(outcomes),
        reasons=reasons,
        saved_seconds=figures["saved"] / MICROSECONDS,
        compile_seconds=figures["built"] / MICROSECONDS,
    )


def _view_of(worker: Heartbeat) -> schemas.WorkerView:
    members = worker._asdict() | {"toolchain": worker.toolchain.to_json()}
    return schemas.WorkerView.model_validate(members)
