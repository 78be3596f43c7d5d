"""Prometheus's view. It comes from SQL and Redis, so every server gives the whole farm's figures.

No label holds a kernel's name, a job label or a key.
"""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from cukiln_compilers.all_compilers import STAGES, UPLOADABLE
from cukiln_core.replies import OUTCOMES
from cukiln_server.db import latency
from cukiln_server.db.rollups import Totals
from cukiln_server.stats.health import Health

# The totals, and the misses by kind. None while SQL is down, and their metrics are then left out.
Counted = tuple[Totals, dict[str, int]] | None


def as_prometheus_text(health: Health, counted: Counted) -> bytes:
    return generate_latest(
        _Collector([*_of_health(health), *(_of_sql(*counted) if counted else ())])
    )


class _Collector(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _of_health(health: Health) -> Iterator[Metric]:
    is_up, workers, _, queue, memory, store = health
    yield _gauges("up", "Whether this server can use the part", "part", is_up)
    if queue:
        yield _gauge("workers", "Live workers", len(workers))
        yield _gauge("slots", "Their slots", sum(worker.slots for worker in workers))
        yield _gauge("gpus", "Their GPUs", sum(len(worker.gpus) for worker in workers))
        yield _gauges("jobs", "Jobs queued or running", "stage", queue.jobs)
    if memory:
        yield _gauge("cache_bytes", "The memory that the cache uses", memory.used_bytes)
        yield _gauge("cache_limit_bytes", "Its limit, or 0", memory.max_bytes)
        yield CounterMetricFamily("cukiln_evictions", "Keys evicted", memory.evictions)
    if store:
        yield _gauge("store_bytes", "The size of the durable store", store.used_bytes)
        yield _gauge("store_limit_bytes", "Its limit", store.max_bytes)


def _of_sql(totals: Totals, misses: dict[str, int]) -> Iterator[Metric]:
    outcomes = dict.fromkeys(map(str, OUTCOMES), 0) | totals.named("outcome")
    runs = {stage: totals.runs.get(stage, 0) for stage in STAGES}
    uploads = {each.route: 0 for each in UPLOADABLE} | totals.named("upload")
    yield _counts("requests", "Requests", "outcome", outcomes)
    yield _counts("reasons", "Compiles that left the fast path", "reason", totals.named("reason"))
    yield _counts("misses", "Requests that were not hits", "kind", misses)
    yield _counts("runs", "Compiler runs on workers or for uploads", "stage", runs)
    yield _counts("uploads", "Entries that clients built, and that were stored", "route", uploads)
    yield CounterMetricFamily("cukiln_failed_runs", "Runs with no result", totals.failed_runs)
    saved = totals.saved_seconds
    yield CounterMetricFamily("cukiln_saved_seconds", "Compile time that hits saved", saved)
    yield _gauge("cubins", "Different cubins on record", totals.cubins)
    bounds = [str(bound).replace("inf", "+Inf") for bound in latency.BOUNDS]
    family = HistogramMetricFamily("cukiln_request_seconds", "Time to answer", labels=["outcome"])
    for outcome, buckets in totals.latencies().items():
        below = list(zip(bounds, latency.cumulative(buckets), strict=True))
        family.add_metric([outcome], below, totals.waited_seconds(outcome))
    yield family


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"cukiln_{name}", meaning, labels=[label])
    for value, amount in values.items():
        family.add_metric([value], amount)
    return family


def _counts(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"cukiln_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _gauge(name: str, meaning: str, value: int) -> Metric:
    return GaugeMetricFamily(f"cukiln_{name}", meaning, value)
