"""Compiling what nobody has compiled."""

import contextlib
import secrets
from collections.abc import Iterator

import psutil

from benchmarks.bench import CORES, Bench, interleaved
from benchmarks.figures import Figure, Target
from benchmarks.start_up import Launches
from examples import EXAMPLES

_PROCESSES = 8


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.service(workers=1) as service:

        def run(way: str, *names: str) -> Launches:
            unseen = [f"{name}:kernel_{secrets.token_hex(8)}" for name in names]
            with service.expecting("compiled", len(names) if way == "cukiln" else 0):
                return Launches(*bench.run("launches", way, *unseen, **service.variables))

        def both(rounds: int, *names: str) -> list[list[Launches]]:
            return interleaved(rounds, lambda: run("cukiln", *names), lambda: run("stock", *names))

        both(1, "transpose")  # writes Python's bytecode
        seconds = ([run.seconds for run in runs] for runs in both(bench.rounds, *EXAMPLES))
        yield Figure("Ten kernels cold, one worker", "s", Target("times", most=1.05), *seconds)
        # The first kernel pays for stock's imports and probes, and for ours.
        sides = both(5 * bench.rounds, "transpose", "vector_add")
        seconds = ([run.marks[1] - run.marks[0] for run in runs] for runs in sides)
        yield Figure("One cold vector add", "ms", Target("more", most=60), *seconds)


def measure_crowd(bench: Bench) -> Iterator[Figure]:
    def ours() -> tuple[float, float]:
        with bench.service(workers=1) as service, service.expecting("compiled", len(EXAMPLES)):
            return _cpu_of_a_crowd(bench, "cukiln", service.variables)

    with bench.service(workers=1) as first:
        for way in ("cukiln", "stock"):  # writes Python's bytecode
            bench.run("launches", way, "transpose", **first.variables)
    sides = interleaved(bench.rounds, ours, lambda: _cpu_of_a_crowd(bench, "stock", {}))
    launching, whole = ([[run[part] for run in runs] for runs in sides] for part in (0, 1))
    yield Figure("CPU of eight cold processes", "s", Target("less", least=6), *launching)
    yield Figure("The same, with Python's start, imports and exit", "s", Target("less"), *whole)


def measure_sweep(bench: Bench) -> Iterator[Figure]:
    def seconds_with(workers: int) -> float:
        with bench.service(workers) as service:
            return float(bench.run("sweep", "usual", **service.variables))

    many = min(CORES, 8)
    together, alone, *bare = interleaved(
        bench.rounds,
        lambda: seconds_with(many),
        lambda: seconds_with(1),
        lambda: float(bench.run("sweep", "usual", str(many))),
        lambda: float(bench.run("sweep", "usual", "1")),
    )
    target = Target("less", 0.85 * many)
    yield Figure(f"Cold sweep, {many} workers; one", "s", target, together, alone)
    yield Figure(f"Bare tileiras on that sweep, {many} at once; one", "s", Target("less"), *bare)


def _cpu_of_a_crowd(bench: Bench, way: str, variables: dict[str, str]) -> tuple[float, float]:
    """From their first launch to their last cubin, and from their start to their exit."""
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
            print(file=process.stdin, flush=True)
        for process in crowd:
            assert process.stdout and process.stdout.readline()
        launching = _machine_cpu() - at_launch
    return launching, _machine_cpu() - at_start


def _machine_cpu() -> float:
    """The whole machine's, so that no short-lived child of the service is missed."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq
