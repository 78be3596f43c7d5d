"""Compiles matmul configs all at once, as the named sweep has them: `SWEEP`."""

import itertools
import sys
import time
from collections.abc import Sequence

from cuda.tile.compilation import KernelSignature

import cukiln
from examples import EXAMPLES

# The three tile sizes, and the occupancy.
_SWEEPS: dict[str, tuple[Sequence[int], ...]] = {
    "usual": ((32, 64, 128), (32, 64, 128), (16, 32, 64), (1, 2)),
    "long": ([256], [256], [64, 128], range(1, 33)),
}


def main(name: str) -> None:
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
    with cukiln.Client() as client:
        started = time.perf_counter()
        results = client.compile_many(items)
        print(time.perf_counter() - started)
    assert {getattr(result, "outcome", result) for result in results} == {"compiled"}, results


if __name__ == "__main__":
    main(sys.argv[1])
