"""Prometheus's view. It comes from SQL and Redis, so every server gives the whole farm's figures.

No label holds a kernel's name, a job or a key.
"""

from collections.abc import Iterator, Mapping

import fastapi
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from cukiln_core.jobs import STAGES
from cukiln_server import figures, latency
from cukiln_server.survey import Survey, take_survey

router = APIRouter()


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(http: fastapi.Request) -> Response:
    """The whole farm's figures, for Prometheus."""
    text = generate_latest(_Figures(await take_survey(http)))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


class _Figures(Collector):
    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def collect(self) -> Iterator[Metric]:
        totals, stats, misses, jobs, memory = self._survey
        outcomes = {str(name): count for name, count in stats.outcomes.items()}
        runs = {str(stage): totals.runs.get(stage, 0) for stage in STAGES}
        yield _counts("requests", "Requests", "outcome", outcomes)
        yield _counts("reasons", "Compiles that left the fast path", "reason", stats.reasons)
        yield _counts("misses", "Requests that started a job", "kind", misses)
        yield _counts("runs", "Runs on workers", "stage", runs)
        yield CounterMetricFamily("cukiln_failed_runs", "Runs with no result", stats.failed_runs)
        saved = figures.saved_seconds(totals)
        yield CounterMetricFamily("cukiln_saved_seconds", "Compile time that hits saved", saved)
        yield self._latency()
        yield _gauge("cubins", "Different cubins on record", stats.cubins)
        yield _gauge("workers", "Live workers", len(stats.workers))
        yield _gauge("slots", "Their slots", sum(worker.slots for worker in stats.workers))
        yield _gauge("gpus", "Their GPUs", sum(len(worker.gpus) for worker in stats.workers))
        if jobs is not None:
            queue = GaugeMetricFamily("cukiln_jobs", "Jobs queued or running", labels=["stage"])
            for stage, count in jobs.items():
                queue.add_metric([stage], count)
            yield queue
        if memory:
            yield _gauge("cache_bytes", "The memory that the cache uses", memory.used_bytes)
            yield _gauge("cache_limit_bytes", "Its limit, or 0", memory.most_bytes)
            yield CounterMetricFamily("cukiln_evictions", "Keys evicted", memory.evictions)

    def _latency(self) -> Metric:
        totals, bounds = (
            self._survey.totals,
            [str(bound).replace("inf", "+Inf") for bound in latency.BOUNDS],
        )
        family = HistogramMetricFamily(
            "cukiln_request_seconds", "Time to answer", labels=["outcome"]
        )
        for outcome, buckets in figures.latencies(totals).items():
            below = list(zip(bounds, latency.cumulative(buckets), strict=True))
            family.add_metric([outcome], below, figures.waited_seconds(totals, outcome))
        return family


def _counts(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"cukiln_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _gauge(name: str, meaning: str, value: int) -> Metric:
    return GaugeMetricFamily(f"cukiln_{name}", meaning, value)
