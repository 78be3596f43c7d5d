"""The ten examples in a fresh process with everything warm, beside cuda-tile's disk cache."""

import functools
import os
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, interleaved
from benchmarks.delay import delayed
from benchmarks.figures import Figure, Target
from cukiln_compilers.tileiras.install import PATH_VARIABLE, find_toolkit
from cukiln_core.replies import Outcome
from examples import EXAMPLES

_ROUND_TRIP = 0.020


class Launches(NamedTuple):
    seconds: float
    marks: list[float]  # when each kernel was ready
    added_bytes: int


def measure(bench: Bench) -> Iterator[Figure]:
    warm, elsewhere = bench.caches(), {PATH_VARIABLE: _copy_of_assembler(bench.folder())}
    with bench.service(workers=1) as service, delayed(service.url, _ROUND_TRIP) as far_url:

        def stock() -> Launches:
            return Launches(*bench.run("launches", "stock", *EXAMPLES, **warm))

        def ours(outcome: Outcome, variables: dict[str, str]) -> Launches:
            with service.expecting(outcome, len(EXAMPLES)):
                given = service.variables | variables
                return Launches(*bench.run("launches", "cukiln", *EXAMPLES, **given))

        ways: dict[str, tuple[float, Outcome, dict[str, str]]] = {
            "local cache": (12, "local_hit", warm),
            "server, local cache empty": (6, "hit", {}),
            "server, tileiras to hash": (5, "hit", elsewhere),
            "server 20 ms away, local cache empty": (1, "hit", {"CUKILN_URL": far_url}),
            "server 20 ms away, tileiras to hash": (
                3,
                "hit",
                elsewhere | {"CUKILN_URL": far_url},
            ),
        }
        stock()
        ours("compiled", warm)
        ours("hit", elsewhere)
        takes = (functools.partial(ours, *way[1:]) for way in ways.values())
        peer, *samples = interleaved(5 * bench.rounds, stock, *takes)
    for (name, (least, _, _)), runs in zip(ways.items(), samples, strict=True):
        seconds = ([run.seconds for run in each] for each in (runs, peer))
        yield Figure(f"Ten kernels: {name}", "ms", Target("less", least), *seconds)
    ready = ([run.marks[-1] for run in each] for each in (samples[0], peer))
    yield Figure("Ten kernels: local cache, without the last report", "ms", Target("less"), *ready)
    added = [max(run.added_bytes for run in runs) for runs in zip(*samples, strict=True)]
    yield Figure("Memory that the client adds", "MB", Target("alone", most=15), added)
    if bench.plot:
        lines = {f"cuKiln: {name}": runs for name, runs in zip(ways, samples, strict=True)}
        _plot(bench.plot, {"cuda-tile: warm disk cache": peer} | lines)


def _copy_of_assembler(folder: str) -> str:
    """As another machine has it: the same content, in files that no worker has hashed."""
    toolkit = find_toolkit()
    assert toolkit
    root = os.path.commonpath(toolkit.files)
    copies = [Path(folder, os.path.relpath(file, root)) for file in toolkit.files]
    for file, copy in zip(toolkit.files, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    os.sync()
    return str(copies[0])


def _plot(file: Path, lines: dict[str, list[Launches]]) -> None:
    from matplotlib.figure import Figure as Drawing

    drawing = Drawing(figsize=(7.5, 4.2), layout="constrained")
    axes = drawing.subplots()
    for label, runs in lines.items():
        marks = zip(*(run.marks for run in runs), strict=True)
        times = [0, *(1000 * statistics.median(each) for each in marks)]
        axes.plot(range(len(times)), times, marker="o", markersize=4, label=label)
    axes.set(xlabel="Kernels ready in a fresh process", ylabel="Milliseconds (median)")
    axes.set(xticks=range(len(EXAMPLES) + 1), ylim=(0, 1.3 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", fontsize="small")
    drawing.savefig(file, dpi=110)
