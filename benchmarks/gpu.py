"""What only a GPU can show."""

from collections.abc import Iterator

from benchmarks.bench import Bench, interleaved
from benchmarks.figures import Figure, Target

_WORKERS = 8


def measure_launch(bench: Bench) -> Iterator[Figure]:
    with bench.service(workers=1) as service:
        runs = [bench.run("warm_launch", **service.variables) for _ in range(bench.rounds)]
    yield Figure("A warm `ct.launch`", "µs", Target("times", most=1), *zip(*runs, strict=True))


def measure_tuning(bench: Bench) -> Iterator[Figure]:
    def ours() -> float:
        with bench.service(_WORKERS) as service:
            return float(bench.run("tuning", "cukiln", **service.variables))

    sides = interleaved(bench.rounds, ours, lambda: float(bench.run("tuning", "stock")))
    work = f"Autotuning 16 configs: compiling, {_WORKERS} workers"
    yield Figure(work, "s", Target("times", most=0.2), *sides)
