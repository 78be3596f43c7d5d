"""Asks for each named example's cubin just as a first launch does: `stock|cukiln NAME...`.

`NAME:SYMBOL` gives the kernel another symbol, and so makes it new to every cache.
Its clock starts at the first line of input, before cuKiln is imported. It stops after cuKiln has
sent its statistics.
"""

import json
import os
import sys
import time

from cuda.tile import _cext

from examples import EXAMPLES

_H100 = (9, 0)


def _resident_bytes() -> int:
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main(through_cukiln: bool, names: list[str]) -> None:
    work = [
        (EXAMPLES[name].kernel, EXAMPLES[name].signature().with_symbol(symbol or None))
        for name, _, symbol in (given.partition(":") for given in names)
    ]
    print("ready", flush=True)
    sys.stdin.readline()
    marks, resident, started = [], _resident_bytes(), time.perf_counter()
    if through_cukiln:
        import cukiln

        cukiln.install()
    for kernel, signature in work:
        kernel._compile(signature, _cext.default_tile_context, _H100)
        marks.append(time.perf_counter() - started)
    if through_cukiln:
        cukiln.uninstall()
    print(json.dumps([time.perf_counter() - started, marks, _resident_bytes() - resident]))
    sys.stdout.flush()
    sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1] == "cukiln", sys.argv[2:])
