"""The dashboard's data, with 100,000 entries, 10,000 runs and a month of statistics."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, Service
from benchmarks.figures import Figure, Target
from benchmarks.made_up import fill_record, fill_runs, key_number
from cukiln_server.db.engine import sqlite_file

_ENTRIES, _RUNS = 100_000, 10_000
_PAGES = {
    **{f"overview, {span}": f"overview?period={span}" for span in ("hour", "day", "month")},
    "overview, month, split by job": "overview?period=month&split=job",
    "overview, month, one job": "overview?period=month&job=job-7",
    "overview, month, one kernel": "overview?period=month&kernel=kernel_77",
    "overview, month, one target": "overview?period=month&target=sm_90",
    "kernels": "by/kernel?period=month",
    "runs": "runs?period=month",
    "runs of one kernel": "runs?period=month&kernel=kernel_77",
    "misses": "misses?period=month",
    "failures": "failures?period=month",
    "entries": "entries?period=month",
    "search": "entries?text=kernel_1234",
    "search in vain": "entries?text=absent",
    "an entry": f"entries/{key_number(0)}",
    "health": "health",
}


def measure(bench: Bench) -> Iterator[Figure]:
    data = bench.folder()
    database = bench.postgres_url or sqlite_file(Path(data))
    if bench.postgres_url:
        bench.environment["CUKILN_DATABASE_URL"] = bench.postgres_url
    fill_record(database, _ENTRIES)
    run_id = fill_runs(database, _RUNS, _ENTRIES)
    with bench.service(workers=0, data=data) as service:
        for name, path in (_PAGES | {"a run": f"runs/{run_id}"}).items():
            times = [_seconds_for(service, path) for _ in range(3 * bench.rounds)]
            yield Figure(f"Dashboard: {name}", "ms", Target("alone", most=300), times)


def _seconds_for(service: Service, path: str) -> float:
    started = time.perf_counter()
    service.ask(f"/v1/dashboard/{path}")
    return time.perf_counter() - started
