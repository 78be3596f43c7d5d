"""What a hundred times the entries, ten times the helpers, and many requests cost."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.bench import Bench, Service, interleaved
from benchmarks.figures import Figure, Target
from benchmarks.load import Wrk
from benchmarks.made_up import entry_for, fill_record, fill_redis, key_number
from cukiln._disk import Disk
from cukiln_core.limits import MIB
from cukiln_server.db.engine import sqlite_file

_MANY, _FEW = 100_000, 1000
_BYTES = 2000  # small, so that a fixed cost for each entry shows
_MEMORY_MB = 64
_WITHIN_A_TENTH = Target("times", most=1.1)


def measure(bench: Bench) -> Iterator[Figure]:
    rounds = 5 * bench.rounds
    takes = (functools.partial(bench.run, "capture", count) for count in ("1000", "100", "10"))
    thousand, hundred, ten = interleaved(rounds, *takes)
    yield Figure("Capture, 100 helpers; 10", "ms", Target("times", most=10), hundred, ten)
    yield Figure("Capture, 1,000 helpers; 100", "ms", Target("times", most=10), thousand, hundred)
    takes = (_local_hits(bench, count) for count in (_MANY, _FEW))
    yield Figure(
        "Local hit, 100,000 entries; 1,000", "µs", _WITHIN_A_TENTH, *interleaved(rounds, *takes)
    )
    with _holding(bench, _MANY, 0) as large, _holding(bench, _FEW, 0) as small:
        sides = _latencies(bench, _asking(bench, large, _MANY), _asking(bench, small, _FEW))
    yield Figure("Hit from Redis, 100,000 entries; 1,000", "µs", _WITHIN_A_TENTH, *sides)
    with _holding(bench, _MANY, _MEMORY_MB) as large, _holding(bench, _FEW, _MEMORY_MB) as small:
        first, second = (_resident_after_many_requests(bench, large) for _ in range(2))
        sides = _latencies(bench, _asking(bench, large, _FEW), _asking(bench, small, _FEW))
    yield Figure("Hit from memory, 100,000 entries; 1,000", "µs", _WITHIN_A_TENTH, *sides)
    beyond = "Server's memory beyond its cache, after 100,000 requests"
    yield Figure(beyond, "MB", Target("alone", most=200), [first - _MEMORY_MB * MIB])
    yield Figure(
        "Its memory after 200,000; after 100,000",
        "MB",
        Target("times", most=1.05),
        [second],
        [first],
    )


def _local_hits(bench: Bench, count: int) -> functools.partial[float]:
    disk = Disk(bench.folder(), 1 << 40)
    for key in map(key_number, range(count)):
        disk.write(key, entry_for(key, _BYTES))
    return functools.partial(bench.run, "local_hits", str(count), CUKILN_CACHE_DIR=disk.folder)


@contextlib.contextmanager
def _holding(bench: Bench, count: int, memory_mb: int) -> Iterator[Service]:
    fill_record(sqlite_file(Path(data := bench.folder())), count)
    with bench.service(0, f"--memory-mb={memory_mb}", data=data) as service:
        fill_redis(service.redis_url, count, _BYTES)
        yield service


def _asking(bench: Bench, service: Service, count: int) -> Wrk:
    return Wrk(bench, service.url, service.token, map(key_number, range(count)))


def _latencies(bench: Bench, large: Wrk, small: Wrk) -> list[list[float]]:
    takes = (lambda: large.run(1, seconds=1).median), (lambda: small.run(1, seconds=1).median)
    return interleaved(5 * bench.rounds, *takes)


def _resident_after_many_requests(bench: Bench, service: Service) -> int:
    wrk, requests = _asking(bench, service, _MANY), 0
    while requests < _MANY:
        requests += wrk.run(connections=16).requests
    return psutil.Process(service.pid).memory_info().rss
