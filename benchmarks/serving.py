"""Hits of 60 kB from one server process, with tokens and counting on."""

import contextlib
import statistics
import time
from collections.abc import Iterator

from benchmarks.bench import CORES, Bench, Service, interleaved, wait_until
from benchmarks.figures import Figure, Target
from benchmarks.load import Wrk, nginx_serving
from benchmarks.made_up import entry_for, fill_redis, key_number
from cukiln._http import Http

_BYTES, _CONNECTIONS = 60_000, 32
_KEY = key_number(0)


def measure(bench: Bench) -> Iterator[Figure]:
    with (
        bench.service(workers=0) as service,
        bench.service(0, "--memory-mb=0") as forgetful,
        nginx_serving(bench, _KEY, entry_for(_KEY, _BYTES)) as nginx,
    ):
        ours, peer = _asking(bench, service), Wrk(bench, nginx, service.token, [_KEY])
        unremembered = _asking(bench, forgetful)
        memory, redis, files = interleaved(
            2 * bench.rounds,
            lambda: ours.run(_CONNECTIONS).rate,
            lambda: unremembered.run(_CONNECTIONS).rate,
            lambda: peer.run(_CONNECTIONS).rate,
        )
    yield Figure("Hits from memory; nginx", "/s", Target("times", least=0.5), memory, files)
    yield Figure("Hits from Redis; nginx", "/s", Target("times"), redis, files)


def measure_p99(bench: Bench) -> Iterator[Figure]:
    for sweep, workers, where, most in (
        ("long jobs", max(CORES - 1, 1), "all cores but one", 3),
        ("long jobs", CORES, "every core", 3),
        ("short jobs", CORES, "every core", None),
    ):
        runs = [_p99_busy_and_idle(bench, workers, sweep) for _ in range(bench.rounds)]
        work = f"Hit p99, {sweep} on {where}; idle"
        yield Figure(work, "ms", Target("times", most=most), *zip(*runs, strict=True))


def _asking(bench: Bench, service: Service) -> Wrk:
    fill_redis(service.redis_url, 1, _BYTES)
    return Wrk(bench, service.url, service.token, [_KEY])


def _p99_busy_and_idle(bench: Bench, workers: int, sweep: str) -> tuple[float, float]:
    with bench.service(workers) as service:

        def is_every_slot_busy() -> bool:
            jobs = service.ask("/v1/dashboard/overview")["jobs"]
            return bool(jobs["assembler"] > max(workers, jobs["frontend"]))

        fill_redis(service.redis_url, 1, _BYTES)
        idle = _paced_p99(service)
        with bench.start("sweep", sweep, **service.variables) as client:
            try:
                wait_until(is_every_slot_busy)
                busy = _paced_p99(service)
                assert is_every_slot_busy()
            finally:
                client.kill()
    return busy, idle


def _paced_p99(service: Service) -> float:
    times = []
    with contextlib.closing(Http(service.url, service.token, "benchmark")) as http:
        for _ in range(800):
            time.sleep(0.005)
            started = time.perf_counter()
            with http.request(f"/v1/entries/{_KEY}") as reply:
                assert len(reply.read_rest(2 * _BYTES)) > _BYTES
            times.append(time.perf_counter() - started)
    return statistics.quantiles(times, n=100)[-1]
