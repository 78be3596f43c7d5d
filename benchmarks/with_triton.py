"""Triton through cuKiln, beside Triton with its own disk cache. They need no GPU."""

from collections.abc import Iterator

from benchmarks.bench import CORES, Bench, interleaved
from benchmarks.figures import Figure, Target

_SMALL_KERNELS = 300


def measure_libraries(bench: Bench) -> Iterator[Figure]:
    """The server has no worker, so every entry is an upload, and a new machine hashes Triton."""

    def machine() -> dict[str, str]:
        return {"TRITON_CACHE_DIR": bench.folder(), **bench.caches()}

    def run(way: str, variables: dict[str, str]) -> float:
        return float(bench.run("triton_libraries", way, **variables)[1])

    def new_machine() -> float:
        with service.expecting("hit", kernels):
            return run("cukiln", service.variables | machine())

    def same_machine() -> float:
        with service.expecting("local_hit", kernels):
            return run("cukiln", ours)

    with bench.service(workers=0) as service:
        theirs, ours = machine(), service.variables | machine()
        kernels, _ = bench.run("triton_libraries", "stock", **theirs)
        with service.expecting("compiled", kernels):
            run("cukiln", ours)
        takes = lambda: run("stock", theirs), new_machine, same_machine
        warm, new, same = interleaved(3 * bench.rounds, *takes)
    work = f"{kernels} kernels of liger-kernel and fla-core"
    yield Figure(f"{work}, new machine", "ms", Target("times", most=1.25), new, warm)
    yield Figure(f"{work}, same machine", "ms", Target("times", most=1.1), same, warm)


def measure_cold(bench: Bench) -> Iterator[Figure]:
    """Strict mode is off, as by default, since it would wait for each upload."""

    def run(way: str, **variables: str) -> float:
        variables |= {"TRITON_CACHE_DIR": bench.folder(), "CUKILN_STRICT": "0"}
        return float(bench.run("small_triton_kernels", way, str(_SMALL_KERNELS), **variables))

    def ours(may_upload: str) -> float:
        with service.expecting("compiled", _SMALL_KERNELS):
            return run("cukiln", CUKILN_UPLOAD=may_upload, **service.variables)

    with bench.service(CORES) as service:
        takes = lambda: run("stock"), lambda: ours("1"), lambda: ours("0")
        stock, *samples = interleaved(bench.rounds, *takes)
    for way, seconds in zip(("uploaded", "by a worker"), samples, strict=True):
        work = f"{_SMALL_KERNELS} small Triton kernels, cold, {way}"
        yield Figure(work, "s", Target("times", most=1.15), seconds, stock)
