"""Compiling what nobody has compiled. Every run has a new service and empty caches."""

import contextlib
from collections.abc import Iterator

import psutil

from benchmarks.bench import CORES, Bench, interleaved, result_of
from benchmarks.figures import Figure, Target
from benchmarks.start_up import Launches
from examples import EXAMPLES

_PROCESSES = 8


def measure(bench: Bench) -> Iterator[Figure]:
    # The first kernel pays for stock's imports and probes, and for our connection.
    names = sorted(EXAMPLES, key=lambda name: (name != "transpose", name != "vector_add"))

    def ours() -> Launches:
        with bench.service(workers=1) as service, service.expecting("compiled", len(names)):
            return Launches(*bench.run("launches", "cukiln", *names, **service.variables))

    def stock() -> Launches:
        return Launches(*bench.run("launches", "stock", *names))

    for way in ("stock", "cukiln"):
        bench.run("launches", way)
    sides = interleaved(bench.rounds, ours, stock)
    seconds = ([run.seconds for run in runs] for runs in sides)
    yield Figure("Ten kernels cold, one worker", "s", Target("times", most=1.05), *seconds)
    seconds = ([run.marks[1] - run.marks[0] for run in runs] for runs in sides)
    yield Figure("One cold vector add", "ms", Target("more", most=60), *seconds)


def measure_crowd(bench: Bench) -> Iterator[Figure]:
    def ours() -> tuple[float, float]:
        with bench.service(workers=1) as service, service.expecting("compiled", len(EXAMPLES)):
            return _cpu_of_a_crowd(bench, "cukiln", service.variables)

    sides = interleaved(bench.rounds, ours, lambda: _cpu_of_a_crowd(bench, "stock", {}))
    launching, whole = ([[run[part] for run in runs] for runs in sides] for part in (0, 1))
    yield Figure("CPU of eight cold processes", "s", Target("less", least=6), *launching)
    yield Figure("The same, with Python's start and imports", "s", Target("less"), *whole)


def measure_sweep(bench: Bench) -> Iterator[Figure]:
    def seconds_with(workers: int) -> float:
        with bench.service(workers) as service:
            return float(bench.run("sweep", "sm_90", **service.variables))

    many = min(CORES, 8)
    sides = interleaved(bench.rounds, lambda: seconds_with(many), lambda: seconds_with(1))
    yield Figure(f"Cold sweep, {many} workers; one", "s", Target("less", 0.85 * many), *sides)


def _cpu_of_a_crowd(bench: Bench, way: str, variables: dict[str, str]) -> tuple[float, float]:
    """From their first launch, and from their start."""
    shared, at_start = bench.caches() | variables, _machine_cpu()
    with contextlib.ExitStack() as exits:
        crowd = [
            exits.enter_context(bench.start("launches", way, *EXAMPLES, **shared))
            for _ in range(_PROCESSES)
        ]
        for process in crowd:
            assert process.stdout and process.stdout.readline() == "ready\n"
        at_launch = _machine_cpu()
        for process in crowd:
            assert process.stdin
            process.stdin.close()
            process.stdin = None
        for process in crowd:
            result_of(process)
    return _machine_cpu() - at_launch, _machine_cpu() - at_start


def _machine_cpu() -> float:
    """The whole machine's, so that no short-lived child of the service is missed."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq
