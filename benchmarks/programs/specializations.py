"""Seconds to get ten tile sizes of the swizzled matmul in a file, in turn: `stock|cukiln FILE`."""

import itertools
import runpy
import sys
import time

from cuda.tile import _cext
from cuda.tile.compilation import KernelSignature

from examples import EXAMPLES

_H100 = (9, 0)


def main(through_cukiln: bool, file: str) -> None:
    kernel, usual = runpy.run_path(file)["swizzled_matmul"], EXAMPLES["swizzled_matmul"].signature()
    started = time.perf_counter()
    if through_cukiln:
        import cukiln

        cukiln.install()
    for tiles in itertools.islice(itertools.product((64, 128), (64, 128), (16, 32, 64)), 10):
        signature = KernelSignature([*usual.parameters[:3], *tiles], usual.calling_convention)
        kernel._compile(signature, _cext.default_tile_context, _H100)
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(sys.argv[1] == "cukiln", sys.argv[2])
