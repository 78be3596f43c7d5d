"""Each figure's one definition, for /v1/stats, /metrics and the dashboard."""

from collections import defaultdict

from cukiln_core.jobs import Announcement
from cukiln_core.replies import OUTCOMES, Outcome, hit_rate
from cukiln_server import schemas
from cukiln_server.database import Totals
from cukiln_server.rollups import MICROSECONDS, CountKind, Facet


def stats_of(totals: Totals, workers: list[Announcement]) -> schemas.Stats:
    outcomes = {outcome: totals.counts.get(("outcome", outcome), 0) for outcome in OUTCOMES}
    return schemas.Stats(
        outcomes=outcomes,
        hit_rate=hit_rate(outcomes),
        reasons=_named(totals, "reason"),
        frontend_runs=totals.runs.get("frontend", 0),
        assembler_runs=totals.runs.get("assembler", 0),
        nvrtc_runs=totals.runs.get("nvrtc", 0),
        failed_runs=totals.failed_runs,
        cubins=totals.cubins,
        workers=[schemas.WorkerView.model_validate_json(worker.to_bytes()) for worker in workers],
    )


def saved_seconds(totals: Totals) -> float:
    return totals.counts.get(("saved", ""), 0) / MICROSECONDS


def waited_seconds(totals: Totals, outcome: str) -> float:
    return totals.counts.get(("waited", outcome), 0) / MICROSECONDS


def latencies(totals: Totals) -> dict[str, dict[float, int]]:
    """For each outcome, the number of requests in each bucket."""
    found: dict[str, dict[float, int]] = defaultdict(dict)
    for name, count in sorted(_named(totals, "latency").items()):
        outcome, _, bound = name.partition(":")
        found[outcome][float(bound)] = count
    return found


def breakdown(totals: Totals, facet: Facet) -> dict[str, dict[Outcome, int]]:
    values = {name.partition(":")[2] for name in _named(totals, facet)}
    return {
        value: {
            outcome: totals.counts.get((facet, f"{outcome}:{value}"), 0) for outcome in OUTCOMES
        }
        for value in sorted(values)
    }


def _named(totals: Totals, wanted: CountKind) -> dict[str, int]:
    return {name: count for (kind, name), count in totals.counts.items() if kind == wanted}
