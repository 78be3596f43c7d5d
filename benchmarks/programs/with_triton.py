"""Seconds to compile the Triton examples, the matmul with two counts of warps: `stock|cukiln`."""

import sys
import time

import triton

from examples.with_triton import matmul, softmax


def main(through_cukiln: bool) -> None:
    started = time.perf_counter()
    if through_cukiln:
        import cukiln

        cukiln.install()
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    for example, warps in ((softmax, 4), (matmul, 4), (matmul, 8)):
        for constants in example.CONSTANTS:
            source = triton.compiler.ASTSource(example.kernel, example.SIGNATURE, constants)
            triton.compile(source, target, {"num_warps": warps})
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(sys.argv[1] == "cukiln")
