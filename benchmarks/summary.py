"""The seconds in the summary of `cukiln run`, beside a stopwatch in the same program."""

import json
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.bench import Bench, result_of
from benchmarks.figures import Figure, Target
from benchmarks.with_torch import new_machine

_AGREES = Target("times", least=0.9, most=1.1)
# Each has the package that it needs, and a program that prints its stopwatch's seconds first.
_PROGRAMS = {
    "cuTile": ("cuda", "stopwatch", "cutile"),
    "Triton": ("triton", "stopwatch", "triton"),
    "make -j2": ("cuda", "stopwatch", "make"),
    "torch.compile": ("torch", "compiled_model", "own", "training", "default"),
}


def measure(bench: Bench) -> Iterator[Figure]:
    for name, (package, *program) in _PROGRAMS.items():
        if find_spec(package):
            rounds = [_one_round(bench, program) for _ in range(bench.rounds)]
            works = "waited, cold", "waited, new machine", "saved, new machine"
            for work, pairs in zip(works, zip(*rounds, strict=True), strict=True):
                said, measured = zip(*pairs, strict=True)
                yield Figure(f"{name}: {work}", "s", _AGREES, said, measured)


def _one_round(bench: Bench, program: list[str]) -> list[tuple[float, float]]:
    """What a stopwatch says was saved is stock's cold time, less the new machine's."""
    home, summary = bench.folder(), Path(bench.folder(), "summary")
    run = [sys.executable, "-m", "cukiln", "run", "--share-graphs", "--json", str(summary), "--"]
    name, *arguments = program

    def stopwatch(under: list[str], variables: dict[str, str]) -> float:
        started = bench.start_under(under, name, *arguments, **(new_machine(home) | variables))
        return float(result_of(started)[0])

    stock = stopwatch([], {})
    with bench.service(workers=2) as service:
        cold, said_cold = stopwatch(run, service.variables), json.loads(summary.read_text())
        warm, said_warm = stopwatch(run, service.variables), json.loads(summary.read_text())
    return [
        (said_cold["waited"], cold),
        (said_warm["waited"], warm),
        (said_warm["saved"], stock - warm),
    ]
