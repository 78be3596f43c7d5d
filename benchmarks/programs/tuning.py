"""Seconds that a cold `exhaustive_search` of 16 matmul configs spends compiling: `stock|cukiln`.

That is its time, less that of a second search with all 16 kernels loaded. Needs a GPU.
"""

import functools
import itertools
import sys
import time
from typing import Any

import cuda.tile as ct
import numpy as np

import cukiln
from examples import EXAMPLES
from examples.device import DeviceArray

CONFIGS = list(itertools.product((64, 128), (64, 128), (32, 64), (1, 2)))


def seconds_compiling() -> float:
    example = EXAMPLES["swizzled_matmul"]
    a, b, out = (DeviceArray(x) for x in example.case().arguments if isinstance(x, np.ndarray))

    def grid(config: Any) -> tuple[int]:
        return (ct.cdiv(out.shape[0], config[0]) * ct.cdiv(out.shape[1], config[1]),)

    def timed(kernel: Any, hints_fn: Any) -> float:
        started = time.perf_counter()
        result = ct.tune.exhaustive_search(
            CONFIGS, 0, grid, kernel, lambda config: (a, b, out, *config[:3]), hints_fn, quiet=True
        )
        assert not result.failures
        return time.perf_counter() - started

    cold = timed(example.kernel, lambda config: {"occupancy": config[3]})
    cukiln.uninstall()
    loaded = functools.cache(lambda config: _Loaded(example.kernel._pyfunc, occupancy=config[3]))
    timed(loaded, None)
    return cold - timed(loaded, None)


class _Loaded(ct.kernel):  # type: ignore[misc]
    def replace_hints(self) -> Any:
        return self


if __name__ == "__main__":
    if sys.argv[1] == "cukiln":
        cukiln.install()
    print(seconds_compiling())
