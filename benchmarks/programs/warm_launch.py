"""Seconds for a launch of a loaded kernel, with cuKiln installed and without. Needs a GPU."""

import json
import statistics
import time
from typing import Any

import cuda.tile as ct
import numpy as np
from cuda.bindings import driver

import cukiln
from examples import EXAMPLES
from examples.device import DeviceArray, succeeded

_LAUNCHES, _TURNS = 500, 41


def main() -> None:
    example = EXAMPLES["vector_add"]
    case, ours, stock = example.case(), example.kernel, example.kernel.replace_hints()
    args = tuple(DeviceArray(a) if isinstance(a, np.ndarray) else a for a in case.arguments)

    def timed(kernel: Any) -> float:
        cukiln.install() if kernel is ours else cukiln.uninstall()
        ct.launch(0, case.grid, kernel, args)
        succeeded(driver.cuCtxSynchronize())
        started = time.perf_counter()
        for _ in range(_LAUNCHES):
            ct.launch(0, case.grid, kernel, args)
        return (time.perf_counter() - started) / _LAUNCHES

    turns = [(timed(ours), timed(stock)) for _ in range(_TURNS)]
    print(json.dumps([statistics.median(times) for times in zip(*turns, strict=True)]))


if __name__ == "__main__":
    main()
