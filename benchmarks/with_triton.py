"""Triton through cuKiln, beside Triton with its own disk cache. They need no GPU."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import CORES, Bench, interleaved
from benchmarks.figures import Figure, Target

_SMALL_KERNELS = 300


def measure_libraries(bench: Bench) -> Iterator[Figure]:
    """The server has no worker, so every entry is an upload, and a new machine hashes Triton."""

    def machine() -> dict[str, str]:
        return {"TRITON_CACHE_DIR": bench.folder(), **bench.caches()}

    def run(way: str, variables: dict[str, str]) -> float:
        return float(bench.run("triton_libraries", way, **variables)[1])

    def new_machine(way: str) -> float:
        with service.expecting("hit", kernels):
            return run(way, service.variables | machine())

    def same_machine() -> float:
        with service.expecting("local_hit", kernels):
            return run("late", ours)

    with bench.service(workers=0) as service:
        theirs, ours = machine(), service.variables | machine()
        kernels, _ = bench.run("triton_libraries", "stock", **theirs)
        with service.expecting("compiled", kernels):
            run("late", ours)
        new = partial(new_machine, "early"), partial(new_machine, "late")
        takes = partial(run, "stock", theirs), *new, same_machine
        warm, early, late, same = interleaved(3 * bench.rounds, *takes)
    work, target = f"{kernels} kernels of liger-kernel and fla-core", Target("times", most=1.25)
    yield Figure(f"{work}, new machine", "ms", target, early, warm)
    yield Figure(f"{work}, new machine, Triton still to hash", "ms", target, late, warm)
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
