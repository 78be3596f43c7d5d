"""What prefetching gives: few round trips for many kernels, and many entries for one request."""

import contextlib
import functools
import json
import statistics
from collections.abc import Iterator

from benchmarks.bench import Bench, interleaved
from benchmarks.delay import delayed
from benchmarks.figures import Figure, Target
from benchmarks.load import Wrk, nginx_serving
from benchmarks.made_up import HIT_BYTES, HIT_KEY, entry_for, fill_redis, key_number
from benchmarks.start_up import Launches
from cukiln._transport.api import Api
from cukiln._transport.http import Http

_KERNELS, _ROUND_TRIP = 300, 0.050
_BATCH, _BATCH_CONNECTIONS, _FILE_CONNECTIONS = 300, 4, 32


def measure_distance(bench: Bench) -> Iterator[Figure]:
    names = [f"transpose:kernel_{number}" for number in range(_KERNELS)]
    with bench.service(workers=1) as service, delayed(service.url, _ROUND_TRIP) as far_url:

        def seconds(**variables: str) -> float:
            with service.expecting("hit", _KERNELS):
                given = service.variables | variables
                return Launches(*bench.run("launches", "cukiln", *names, **given)).seconds

        bench.run("launches", "cukiln", *names, **service.variables)
        far = functools.partial(seconds, CUKILN_URL=far_url)
        ours, near = interleaved(5 * bench.rounds, far, seconds)
        one_by_one = far(CUKILN_PREFETCH="0")
    work = f"{_KERNELS} kernels, server {_ROUND_TRIP * 1000:g} ms away"
    yield Figure(f"{work}; loopback", "ms", Target("more", most=4000 * _ROUND_TRIP), ours, near)
    yield Figure(
        f"{work}; no prefetch", "s", Target("less"), [statistics.median(ours)], [one_by_one]
    )


def measure_batches(bench: Bench) -> Iterator[Figure]:
    program = {"program": HIT_KEY, "variant": ""}
    used = program | {"entry_keys": [*map(key_number, range(_BATCH))], "tuning_keys": []}
    with (
        bench.service(workers=0) as service,
        nginx_serving(bench, HIT_KEY, entry_for(HIT_KEY, HIT_BYTES)) as nginx,
        contextlib.closing(Api(Http(service.url, service.token))) as api,
    ):
        fill_redis(service.redis_url, _BATCH, HIT_BYTES)
        api.call("/v1/reports", {"outcomes": {}, "reasons": {}, "working_set": used})
        assert sum(len(part.results) for part in api.prefetch(program)) == _BATCH
        ours = Wrk(bench, service.url, service.token, [], prefetch=json.dumps(program))
        peer = Wrk(bench, nginx, service.token, [HIT_KEY])
        batched, files = interleaved(
            2 * bench.rounds,
            lambda: ours.run(_BATCH_CONNECTIONS).rate * _BATCH,
            lambda: peer.run(_FILE_CONNECTIONS).rate,
        )
    yield Figure(
        "Entries in batches; nginx's single files", "/s", Target("times", 1), batched, files
    )
