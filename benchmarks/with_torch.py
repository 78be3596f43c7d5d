"""The first call of torch.compile, beside stock and beside PyTorch's own Redis cache."""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Iterator

from benchmarks.bench import Bench, interleaved, result_of
from benchmarks.delay import delayed
from benchmarks.figures import Figure, Target

_ROUND_TRIP = 0.02
_PUBLIC_MODEL = "distilbert/distilgpt2"
_MOST_TIMES_WARM = {"default": 1.3, "max-autotune-no-cudagraphs": 2}
_REMOTE_CACHES = ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")
# Another choice of a product adds its terms in another order.
_TOLERANCE = 1e-3


def measure(bench: Bench) -> Iterator[Figure]:
    for mode in _MOST_TIMES_WARM:
        yield from _compare(bench, "own", "training", mode)


def measure_public_model(bench: Bench) -> Iterator[Figure]:
    for task in ("inference", "training"):
        yield from _compare(bench, _PUBLIC_MODEL, task, "default")


def _compare(bench: Bench, model: str, task: str, mode: str) -> Iterator[Figure]:
    with contextlib.ExitStack() as exits:
        service = exits.enter_context(bench.service(workers=0))
        urls = service.url, exits.enter_context(bench.redis())
        url, redis_url = (exits.enter_context(delayed(each, _ROUND_TRIP)) for each in urls)
        calls = _FirstCalls(bench, model, task, mode)
        warm, home = new_machine(bench.folder()), bench.folder()

        def with_cukiln() -> float:
            command = [sys.executable, "-m", "cukiln", "run", "--share-graphs", "--"]
            given = service.variables | {"CUKILN_URL": url}
            return calls.time(command, given | new_machine(home))

        def with_redis() -> float:
            given = {f"TORCHINDUCTOR_{name}_REMOTE_CACHE": "1" for name in _REMOTE_CACHES}
            given["TORCHINDUCTOR_REDIS_URL"] = redis_url.replace("http", "redis")
            return calls.time([], given | new_machine(home))

        def with_stock() -> float:
            return calls.time([], warm)

        stock_cold, ours_cold, _ = with_stock(), with_cukiln(), with_redis()
        calls.must_hit = True
        ours, stock, peer = interleaved(bench.rounds, with_cukiln, with_stock, with_redis)
    name = f"{model} model, {task}, {mode}, loss {calls.loss:.4f}"
    yield Figure(f"{name}: cold, beside stock", "s", Target("times"), [ours_cold], [stock_cold])
    target = Target("times", most=_MOST_TIMES_WARM[mode])
    yield Figure("New machine, beside stock warm", "s", target, ours, stock)
    yield Figure("New machine, beside PyTorch's Redis", "s", Target("less", least=1), ours, peer)


class _FirstCalls:
    """Each must give the loss and the gradient that the first gave."""

    def __init__(self, bench: Bench, *arguments: str) -> None:
        self._bench, self._arguments = bench, arguments
        self._expected: list[float] = []
        self.must_hit = False

    @property
    def loss(self) -> float:
        return self._expected[0]

    def time(self, under: list[str], variables: dict[str, str]) -> float:
        program = self._bench.start_under(under, "compiled_model", *self._arguments, **variables)
        seconds, compiles, *results = result_of(program)
        self._expected = self._expected or results
        for result, expected in zip(results, self._expected, strict=True):
            assert math.isclose(result, expected, rel_tol=_TOLERANCE), (result, expected)
        assert bool(compiles) != self.must_hit, f"it compiled {compiles} graphs"
        return float(seconds)


def new_machine(home: str) -> dict[str, str]:
    """Empties the folder. Inductor's caches then have the same paths, as machines of a fleet do."""
    shutil.rmtree(home)
    os.mkdir(home)
    names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUKILN_SHIM_DIR"
    return {"TMPDIR": home} | {name: os.path.join(home, name.lower()) for name in names}
