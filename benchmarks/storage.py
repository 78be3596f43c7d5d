"""The durable store, and a server under a crowd or under large requests."""

import contextlib
import functools
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis

from benchmarks.bench import Bench, Service, interleaved, wait_until
from benchmarks.figures import Figure, Target
from benchmarks.made_up import HIT_BYTES, HIT_KEY, fill_redis, fill_store, key_number
from cukiln._transport.api import Api
from cukiln._transport.http import Http
from cukiln_core.limits import MAX_REQUEST_BYTES

_FEW, _MANY, _SMALL_BYTES = 10_000, 1_000_000, 3000
_SAMPLES = 300
_CLIENTS, _KERNELS_EACH, _KERNELS = 200, 100, 2000
_NO_MEMORY = "--memory-mb=0"


def measure(bench: Bench) -> Iterator[Figure]:
    fill_store(Path(data := bench.folder()), _SAMPLES, HIT_BYTES)
    with bench.service(0, _NO_MEMORY, data=data) as service:

        def both() -> tuple[float, float]:
            from_folder = _median_hit(service, _SAMPLES, is_flushed=True)
            with redis.Redis.from_url(service.redis_url) as cache:
                wait_until(lambda: cache.dbsize() == _SAMPLES)
            return from_folder, _median_hit(service, _SAMPLES, is_flushed=False)

        folder, hot = zip(*(both() for _ in range(2 * bench.rounds)), strict=True)
    yield Figure("A hit from the folder; from Redis", "ms", Target("times", most=2), folder, hot)

    with contextlib.ExitStack() as exits:
        takes = []
        for count in (_MANY, _FEW):
            fill_store(Path(data := bench.folder()), count, _SMALL_BYTES)
            service = exits.enter_context(bench.service(0, _NO_MEMORY, data=data))
            takes.append(functools.partial(_median_hit, service, count, True))
            if count == _MANY:
                start = service.start_seconds
        many, few = interleaved(2 * bench.rounds, *takes)
    yield Figure("A hit among 1,000,000; among 10,000", "ms", Target("times", most=1.2), many, few)
    yield Figure("A start with 1,000,000 entries", "s", Target("alone", most=5), [start])


def measure_stampede(bench: Bench) -> Iterator[Figure]:
    def client(number: int) -> None:
        with contextlib.closing(Api(Http(service.url, service.token))) as api:
            together.wait()
            for key in map(
                key_number, random.Random(number).sample(range(_KERNELS), _KERNELS_EACH)
            ):
                assert api.look_up(key)

    seconds = []
    for _ in range(bench.rounds):
        fill_store(Path(data := bench.folder()), _KERNELS, HIT_BYTES)
        together = threading.Barrier(_CLIENTS)
        with bench.service(0, data=data) as service, ThreadPoolExecutor(_CLIENTS) as clients:
            started = time.perf_counter()
            with service.expecting("hit", _CLIENTS * _KERNELS_EACH):
                list(clients.map(client, range(_CLIENTS)))
            seconds.append(time.perf_counter() - started)
    work = f"{_CLIENTS} clients get {_KERNELS_EACH} kernels each, with Redis empty"
    yield Figure(work, "s", Target("alone"), seconds)


def measure_large_requests(bench: Bench) -> Iterator[Figure]:
    with bench.service(workers=1) as service:
        fill_redis(service.redis_url, 1, HIT_BYTES)
        nvrtc = service.ask("/v1/toolchains")["chosen"]["nvrtc"]

        def disturbed() -> float:
            sender = bench.start("large_requests", nvrtc, **service.variables)
            with sender:
                assert sender.stdout and sender.stdout.readline() == "ready\n"
                try:
                    return _slow_hit(service)
                finally:
                    assert sender.poll() is None
                    sender.kill()

        sides = interleaved(bench.rounds, disturbed, lambda: _slow_hit(service))
    yield Figure(
        "A hit's p99 while 8 MiB requests arrive; idle", "ms", Target("times", most=3), *sides
    )


def _median_hit(service: Service, count: int, is_flushed: bool) -> float:
    if is_flushed:
        with redis.Redis.from_url(service.redis_url) as cache:
            cache.flushall()
    with contextlib.closing(Http(service.url, service.token)) as http:
        keys = map(key_number, random.sample(range(count), _SAMPLES))
        return statistics.median(_seconds_for(http, key) for key in keys)


def _slow_hit(service: Service) -> float:
    with contextlib.closing(Http(service.url, service.token)) as http:
        times = [_seconds_for(http, HIT_KEY) for _ in range(5 * _SAMPLES)]
    return statistics.quantiles(times, n=100)[-1]


def _seconds_for(http: Http, key: str) -> float:
    time.sleep(0.004)  # as a program would, which also lets a refill finish
    started = time.perf_counter()
    with http.request(f"/v1/entries/{key}") as reply:
        assert reply.status == 200 and reply.read_rest(MAX_REQUEST_BYTES)
    return time.perf_counter() - started
