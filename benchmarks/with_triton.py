"""The kernels of the Triton examples with an empty Triton cache. It needs Triton, and no GPU."""

from collections.abc import Iterator

from benchmarks.bench import CORES, Bench, interleaved
from benchmarks.figures import Figure, Target

_KERNELS = 9


def measure(bench: Bench) -> Iterator[Figure]:
    def run(way: str, variables: dict[str, str]) -> float:
        return float(bench.run("with_triton", way, TRITON_CACHE_DIR=bench.folder(), **variables))

    def cold() -> float:
        with bench.service(CORES) as new, new.expecting("compiled", _KERNELS):
            return run("cukiln", new.variables)

    def warm() -> float:
        with service.expecting("hit", _KERNELS):
            return run("cukiln", service.variables)

    with bench.service(workers=1) as service:
        run("cukiln", service.variables)
        peer, *ours = interleaved(bench.rounds, lambda: run("stock", {}), warm, cold)
    for way, seconds in zip(("all hits", "cold, one after another"), ours, strict=True):
        yield Figure(f"Nine Triton kernels, {way}", "s", Target("less"), seconds, peer)
