"""A cold autotuning sweep of 16 matmul configs, on a GPU: `python -m benchmarks.sweep`.

Each run is a new process with empty caches. Its time compiling is its cold sweep less a second
sweep with all 16 kernels loaded. cuKiln's client knows its assembler's hash, as on any later use.
"""

import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import cuda.tile as ct
import numpy as np

from examples import EXAMPLES
from examples.device import DeviceArray

WORKERS, ROUNDS = 8, 3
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
    if "cukiln" in sys.modules:
        sys.modules["cukiln"].uninstall()
    loaded = functools.cache(lambda config: _Loaded(example.kernel._pyfunc, occupancy=config[3]))
    timed(loaded, None)
    return cold - timed(loaded, None)


class _Loaded(ct.kernel):  # type: ignore[misc]
    def replace_hints(self) -> Any:
        return self


def run_once(through_cukiln: bool) -> float:
    child = [sys.executable, "-m", "benchmarks.sweep", "--child"]
    with tempfile.TemporaryDirectory() as folder:
        caches = {"CUDA_TILE_CACHE_DIR": f"{folder}/stock", "CUKILN_CACHE_DIR": f"{folder}/local"}
        if not through_cukiln:
            return float(subprocess.check_output(child, env=os.environ | caches))
        cukiln = [sys.executable, "-m", "cukiln"]
        serve = [*cukiln, "serve", "--port=0", f"--workers={WORKERS}", f"--data-dir={folder}/data"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as service:
            try:
                assert service.stdout
                [url] = re.findall(r"http://\S+", service.stdout.readline())
                environment = os.environ | caches | {"CUKILN_URL": url}
                run = [*cukiln, "run", "--strict", "--"]
                other_kernel = [sys.executable, "-m", "examples", "transpose"]
                subprocess.run(run + other_kernel, env=environment, capture_output=True, check=True)
                return float(subprocess.check_output(run + child, env=environment))
            finally:
                service.terminate()


def main() -> None:
    rounds = [(run_once(False), run_once(True)) for _ in range(ROUNDS)]
    stock, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    print("Seconds compiling, stock and cuKiln:", [f"{a:.2f} {b:.2f}" for a, b in rounds])
    print(f"Medians: {stock:.2f} s and {ours:.2f} s with {WORKERS} workers, or {ours / stock:.3f}")


if __name__ == "__main__":
    print(seconds_compiling()) if "--child" in sys.argv else main()
