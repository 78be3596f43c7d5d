"""The farm's totals, as /v1/stats gives them."""

from cukiln_compilers.registry import COMPILERS
from cukiln_core.jobs import Heartbeat
from cukiln_core.replies import OUTCOMES, hit_rate
from cukiln_server import schemas
from cukiln_server.db.rollups import Totals


def stats_of(sums: Totals, workers: list[Heartbeat]) -> schemas.Stats:
    outcomes = {outcome: sums.counts.get(("outcome", outcome), 0) for outcome in OUTCOMES}
    return schemas.Stats(
        outcomes=outcomes,
        hit_rate=hit_rate(outcomes),
        reasons=sums.named("reason"),
        failed_runs=sums.failed_runs,
        cubins=sums.cubins,
        workers=[schemas.WorkerView.model_validate_json(worker.to_bytes()) for worker in workers],
        **{f"{stage}_runs": sums.runs.get(stage, 0) for stage in COMPILERS},
    )
