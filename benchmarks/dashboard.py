"""The dashboard's data on SQLite, with 100,000 entries and a month of statistics."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, Service
from benchmarks.figures import Figure, Target
from benchmarks.made_up import fill_record, key_number

_PATHS = {
    **{
        f"overview, {span}": f"dashboard/overview?period={span}"
        for span in ("hour", "day", "month")
    },
    "failures": "dashboard/failures",
    "misses": "misses?limit=10",
    "entries": "dashboard/entries",
    "search": "dashboard/entries?text=kernel_1234",
    "search in vain": "dashboard/entries?text=absent",
    "an entry": f"dashboard/entries/{key_number(0)}",
    "statistics": "stats",
}


def measure(bench: Bench) -> Iterator[Figure]:
    fill_record(Path(data := bench.folder()), 100_000)
    with bench.service(workers=0, data=data) as service:
        for name, path in _PATHS.items():
            times = [_seconds_for(service, path) for _ in range(3 * bench.rounds)]
            yield Figure(f"Dashboard: {name}", "ms", Target("alone", most=300), times)


def _seconds_for(service: Service, path: str) -> float:
    started = time.perf_counter()
    service.ask(f"/v1/{path}")
    return time.perf_counter() - started
