"""Hits of 60 kB from one server process, with tokens and counting on."""

from collections.abc import Iterator

from benchmarks.bench import Bench, Service, interleaved
from benchmarks.figures import Figure, Target
from benchmarks.load import Wrk, nginx_serving
from benchmarks.made_up import HIT_BYTES, HIT_KEY, entry_for, fill_redis

_CONNECTIONS = 32


def measure(bench: Bench) -> Iterator[Figure]:
    with (
        bench.service(workers=0) as service,
        bench.service(0, "--memory-mb=0") as forgetful,
        nginx_serving(bench, HIT_KEY, entry_for(HIT_KEY, HIT_BYTES)) as nginx,
    ):
        ours, peer = _asking(bench, service), Wrk(bench, nginx, service.token, [HIT_KEY])
        unremembered = _asking(bench, forgetful)
        memory, redis, files = interleaved(
            2 * bench.rounds,
            lambda: ours.run(_CONNECTIONS).rate,
            lambda: unremembered.run(_CONNECTIONS).rate,
            lambda: peer.run(_CONNECTIONS).rate,
        )
    yield Figure("Hits from memory; nginx", "/s", Target("times"), memory, files)
    yield Figure("Hits from Redis; nginx", "/s", Target("times"), redis, files)


def _asking(bench: Bench, service: Service) -> Wrk:
    fill_redis(service.redis_url, 1, HIT_BYTES)
    return Wrk(bench, service.url, service.token, [HIT_KEY])
