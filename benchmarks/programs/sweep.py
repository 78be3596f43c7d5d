"""Compiles matmul configs all at once, as the named sweep has them: `SWEEP [PROCESSES]`.

With `PROCESSES` there is no cuKiln, and only tileiras is timed, so many at once.
"""

import io
import itertools
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.tile.compilation import KernelSignature, export_kernel

import cukiln
from cukiln_compilers.tileiras.assemble import assemble
from cukiln_compilers.tileiras.install import find_toolkit
from examples import EXAMPLES

_Item = tuple[Any, KernelSignature, str]
# The three tile sizes, and the occupancy.
_SWEEPS: dict[str, tuple[Sequence[int], ...]] = {
    "usual": ((32, 64, 128), (32, 64, 128), (16, 32, 64), (1, 2)),
    "long": ([256], [256], [64, 128], range(1, 33)),
}


def main(name: str, processes: str = "") -> None:
    example = EXAMPLES["swizzled_matmul"]
    usual = example.signature()
    items = [
        (
            example.kernel.replace_hints(occupancy=occupancy),
            KernelSignature([*usual.parameters[:3], *tiles], usual.calling_convention),
            "sm_80" if name == "long" else "sm_90",
        )
        for *tiles, occupancy in itertools.product(*_SWEEPS[name])
    ]
    print(_assemble_bare(items, int(processes)) if processes else _compile_on_workers(items))


def _compile_on_workers(items: list[_Item]) -> float:
    with cukiln.Client() as client:
        started = time.perf_counter()
        results = client.compile_many(items)
        seconds = time.perf_counter() - started
    assert {getattr(result, "outcome", result) for result in results} == {"compiled"}, results
    return seconds


def _assemble_bare(items: list[_Item], processes: int) -> float:
    toolkit = find_toolkit()
    assert toolkit
    jobs = []
    for kernel, signature, target in items:
        file = io.BytesIO()
        export_kernel(kernel, [signature], file, gpu_code=target, output_format="tileir_bytecode")
        jobs.append((file.getvalue(), ["--gpu-name", target, "--lineinfo"]))
    started = time.perf_counter()
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(lambda job: assemble(toolkit, *job), jobs))
    return time.perf_counter() - started


if __name__ == "__main__":
    main(*sys.argv[1:])
