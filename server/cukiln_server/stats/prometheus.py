"""Prometheus's view. It comes from SQL and Redis, so every server gives the whole farm's figures.

No label holds a kernel's name, a job label or a key.
"""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from cukiln_compilers.registry import COMPILERS
from cukiln_server.db import latency
from cukiln_server.stats.snapshot import Snapshot


def as_prometheus_text(snapshot: Snapshot) -> bytes:
    return generate_latest(_SnapshotCollector(snapshot))


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        totals, stats, misses, jobs, memory = self._snapshot
        outcomes = {str(name): count for name, count in stats.outcomes.items()}
        runs = {stage: totals.runs.get(stage, 0) for stage in COMPILERS}
        yield _counts("requests", "Requests", "outcome", outcomes)
        yield _counts("reasons", "Compiles that left the fast path", "reason", stats.reasons)
        yield _counts("misses", "Requests that started a job", "kind", misses)
        yield _counts("runs", "Runs on workers", "stage", runs)
        yield CounterMetricFamily("cukiln_failed_runs", "Runs with no result", stats.failed_runs)
        saved = totals.saved_seconds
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
            yield _gauge("cache_limit_bytes", "Its limit, or 0", memory.max_bytes)
            yield CounterMetricFamily("cukiln_evictions", "Keys evicted", memory.evictions)

    def _latency(self) -> Metric:
        totals = self._snapshot.totals
        bounds = [str(bound).replace("inf", "+Inf") for bound in latency.BOUNDS]
        family = HistogramMetricFamily(
            "cukiln_request_seconds", "Time to answer", labels=["outcome"]
        )
        for outcome, buckets in totals.latencies().items():
            below = list(zip(bounds, latency.cumulative(buckets), strict=True))
            family.add_metric([outcome], below, totals.waited_seconds(outcome))
        return family


def _counts(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"cukiln_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _gauge(name: str, meaning: str, value: int) -> Metric:
    return GaugeMetricFamily(f"cukiln_{name}", meaning, value)
