"""A hit's p99 while every worker is busy, beside the idle server's."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from benchmarks.bench import CORES, Bench, wait_until
from benchmarks.figures import Figure, Target
from benchmarks.load import nginx_serving
from benchmarks.made_up import HIT_BYTES, HIT_KEY, entry_for, fill_redis
from cukiln._transport.http import Http


class _P99s(NamedTuple):
    ours: float
    nginx: float


def measure(bench: Bench) -> Iterator[Figure]:
    for where, is_apart in (("on cores of their own", True), ("on the server's cores", False)):
        runs = [_busy_and_idle(bench, is_apart) for _ in range(bench.rounds)]
        sides = list(zip(*runs, strict=True))
        ours, nginx = ([[p99s[at] for p99s in side] for side in sides] for at in (0, 1))
        yield Figure(f"Hit p99, workers busy {where}; idle", "ms", Target("times", most=3), *ours)
    yield Figure("nginx's p99 in those same runs; idle", "ms", Target("times"), *nginx)


def _busy_and_idle(bench: Bench, is_apart: bool) -> tuple[_P99s, _P99s]:
    workers, cores = max(CORES - is_apart, 1), sorted(os.sched_getaffinity(0))
    with (
        bench.service(workers) as service,
        nginx_serving(bench, HIT_KEY, entry_for(HIT_KEY, HIT_BYTES)) as nginx,
        contextlib.ExitStack() as exits,
    ):

        def is_every_slot_busy() -> bool:
            jobs = service.ask("/v1/dashboard/health")["jobs"]
            return bool(jobs["assembler"] > workers and not jobs["frontend"])

        if is_apart:
            exits.callback(os.sched_setaffinity, 0, cores)
            _pin(psutil.Process(), cores[:1])
            _pin(psutil.Process(service.worker_pid), cores[-workers:])
        fill_redis(service.redis_url, 1, HIT_BYTES)
        idle = _p99s(service.url, nginx, service.token)
        exits.callback(exits.enter_context(bench.start("sweep", "long", **service.variables)).kill)
        wait_until(is_every_slot_busy)
        busy = _p99s(service.url, nginx, service.token)
        assert is_every_slot_busy()
    return busy, idle


def _pin(root: psutil.Process, cores: list[int]) -> None:
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)


def _p99s(ours: str, nginx: str, token: str) -> _P99s:
    """Asks each in turn, at 200 requests a second."""
    times: dict[Http, list[float]] = {Http(url, token, "benchmark"): [] for url in (ours, nginx)}
    for http in [*times] * 700:
        time.sleep(0.005)
        started = time.perf_counter()
        with http.request(f"/v1/entries/{HIT_KEY}") as reply:
            assert len(reply.read_rest(2 * HIT_BYTES)) > HIT_BYTES
        times[http].append(time.perf_counter() - started)
    for http in times:
        http.close()
    return _P99s(*(statistics.quantiles(each, n=100)[-1] for each in times.values()))
