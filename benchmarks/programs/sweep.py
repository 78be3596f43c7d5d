"""Compiles matmul configs all at once, for the given targets: `TARGET...`."""

import itertools
import sys
import time

from cuda.tile.compilation import KernelSignature

import cukiln
from examples import EXAMPLES

CONFIGS = list(itertools.product((32, 64, 128), (32, 64, 128), (16, 32, 64), (1, 2)))


def main(targets: list[str]) -> None:
    example = EXAMPLES["swizzled_matmul"]
    usual = example.signature()
    items = [
        (
            example.kernel.replace_hints(occupancy=occupancy),
            KernelSignature([*usual.parameters[:3], *tiles], usual.calling_convention),
            target,
        )
        for target in targets
        for *tiles, occupancy in CONFIGS
    ]
    with cukiln.Client() as client:
        started = time.perf_counter()
        results = client.compile_many(items)
        print(time.perf_counter() - started)
    assert {getattr(result, "outcome", result) for result in results} == {"compiled"}, results


if __name__ == "__main__":
    main(sys.argv[1:])
