"""Calls of nvcc and g++ beside the compiler itself, and beside ccache with Redis."""

import itertools
import json
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, interleaved, result_of
from benchmarks.delay import delayed
from benchmarks.figures import Figure, Target
from cukiln_compilers.toolkit import WHEEL_ROOT

_ROUND_TRIP = 0.02
_CALLS = 4  # in each program. Its first is a row of its own, since that one starts the helper
_TOOLKIT = Path(sysconfig.get_path("platlib"), WHEEL_ROOT)
# The compiler, its flags, and the source, in which NUMBER makes each unit another.
_UNITS = {
    "nvcc, a CUB kernel": (
        "nvcc",
        "-arch=sm_90 -O3 --generate-dependencies-with-compile -MF unit.d -c unit.cu",
        "#include <cub/block/block_radix_sort.cuh>\n"
        "__global__ void sort(int* all) {\n"
        "    int keys[4] = {all[threadIdx.x], NUMBER};\n"
        "    cub::BlockRadixSort<int, 128, 4>().Sort(keys);\n"
        "    all[threadIdx.x] = keys[0];\n"
        "}\n",
    ),
    "g++, a regular expression": (
        "g++",
        "-O2 -MD -c unit.cpp",
        '#include <regex>\nbool f(char* s) { return regex_match(s, std::regex("NUMBER")); }\n',
    ),
    "gcc, a few lines with Python.h": (
        "gcc",
        f"-O3 -fPIC -I{sysconfig.get_path('include')} -MD -c unit.c",
        "#include <Python.h>\nPyObject* f(void) { return PyLong_FromLong(NUMBER); }\n",
    ),
}


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.service(workers=0) as service, bench.redis() as redis:
        near = service.url, redis
        with delayed(near[0], _ROUND_TRIP) as ours, delayed(near[1], _ROUND_TRIP) as theirs:
            for name, unit in _UNITS.items():
                builds = _Builds(bench, service.token, *unit)
                yield from builds.misses(name, *near)
                yield from builds.hits(f"{name}, 20 ms away", ours, theirs)
                yield from builds.hits(f"{name}, on this machine", *near)


class _Builds:
    """Each is on a new machine, with the same paths, since ccache needs that."""

    def __init__(self, bench: Bench, token: str, compiler: str, flags: str, source: str) -> None:
        self._bench, self._token, self._folder = bench, token, bench.folder()
        self._compiler, self._flags, self._source = compiler, flags, source
        self._numbers = itertools.count(time.time_ns() % 10**8, _CALLS)
        self._stored = 0
        self._variables = {"PATH": f"{_TOOLKIT}/bin:{os.environ['PATH']}"}

    def misses(self, name: str, url: str, redis_url: str) -> Iterator[Figure]:
        def ours() -> list[float]:
            self._stored = next(self._numbers)
            return self._ours(url, "compiled")

        mine, stock = interleaved(self._bench.rounds, ours, lambda: self._build([], ""))
        self._ccache(redis_url, "remote_storage_write")
        yield from _figures(f"Miss: {name}", 1.05, mine, stock)

    def hits(self, name: str, url: str, redis_url: str) -> Iterator[Figure]:
        ours, theirs = interleaved(
            self._bench.rounds,
            lambda: self._ours(url, "hit"),
            lambda: self._ccache(redis_url, "remote_storage_hit"),
        )
        yield from _figures(f"Hit: {name}", 1, ours, theirs)

    def _ours(self, url: str, outcome: str) -> list[float]:
        summary = Path(self._bench.folder(), "summary")
        run = [sys.executable, "-m", "cukiln", "run", "--json", str(summary), "--"]
        given = {"CUKILN_URL": url, "CUKILN_TOKEN": self._token, "CUKILN_PREFETCH": "0"}
        seconds = self._build(run, "", **given, CUKILN_SHIM_DIR=self._bench.folder())
        assert json.loads(summary.read_text())["outcomes"][outcome] == _CALLS
        return seconds

    def _ccache(self, redis_url: str, counter: str) -> list[float]:
        log = Path(self._bench.folder(), "log")
        remote = redis_url.replace("http", "redis") + "|connect-timeout=2000"
        given = {"CCACHE_DIR": self._bench.folder(), "CCACHE_REMOTE_STORAGE": remote}
        seconds = self._build([], str(shutil.which("ccache")), **given, CCACHE_STATSLOG=str(log))
        assert log.read_text().count(counter) >= _CALLS
        return seconds

    def _build(self, under: list[str], launcher: str, **variables: str) -> list[float]:
        command = f"{launcher} {self._compiler} {self._flags}"
        arguments = self._folder, command, self._source, str(self._stored), str(_CALLS)
        given = self._variables | variables
        return list(result_of(self._bench.start_under(under, "calls", *arguments, **given)))


def _figures(
    name: str, most: float, ours: list[list[float]], peer: list[list[float]]
) -> Iterator[Figure]:
    for work, calls in ((name, slice(1, None)), (f"{name}, first call", slice(1))):
        mine, theirs = ([each for run in runs for each in run[calls]] for runs in (ours, peer))
        yield Figure(work, "ms", Target("times", most=most), mine, theirs)
