"""A program's run just after a change that makes all of its kernels miss."""

from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import CORES, Bench, interleaved
from benchmarks.figures import Figure, Target
from benchmarks.start_up import Launches
from examples import EXAMPLES, matmul

_DEBUG = {"EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD": "1"}
_BEFORE, _AFTER = "number % (BAND * columns)", "number - band_start * columns"

_Run = Callable[[str, bool, dict[str, str]], float]


def measure(bench: Bench) -> Iterator[Figure]:
    source = Path(matmul.__file__).read_text()
    assert _BEFORE in source
    file = Path(bench.folder(), "kernels.py")

    def examples(way: str, is_changed: bool, variables: dict[str, str]) -> float:
        given = variables | (_DEBUG if is_changed else {})
        return Launches(*bench.run("launches", way, *EXAMPLES, **given)).seconds

    def specializations(way: str, is_changed: bool, variables: dict[str, str]) -> float:
        file.write_text(source.replace(_BEFORE, _AFTER) if is_changed else source)
        return float(bench.run("specializations", way, str(file), **variables))

    for work, run in (
        ("Ten kernels after a change of mode", examples),
        ("Ten specializations after an edit to a helper", specializations),
    ):

        def ours(run: _Run = run) -> float:
            with bench.service(CORES) as service:
                run("cukiln", False, service.variables)
                return run("cukiln", True, service.variables)

        def stock(run: _Run = run) -> float:
            return run("stock", True, {})

        sides = interleaved(bench.rounds, ours, stock)
        yield Figure(f"{work}, {CORES} slots", "s", Target("less", 3), *sides)
