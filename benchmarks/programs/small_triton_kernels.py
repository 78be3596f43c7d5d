"""Seconds to compile small Triton kernels that nobody has compiled, in turn: `stock|cukiln N`."""

import random
import sys
import time

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def fill(x, value: tl.constexpr):  # type: ignore[no-untyped-def]
    tl.store(x, value)


def main(through_cukiln: bool, count: int) -> None:
    target, first = triton.backends.compiler.GPUTarget("cuda", 90, 32), random.randrange(1 << 30)
    started = time.perf_counter()
    if through_cukiln:
        import cukiln

        cukiln.install()
    for value in range(first, first + count):
        signature = {"x": "*i32", "value": "constexpr"}
        triton.compile(triton.compiler.ASTSource(fill, signature, {"value": value}), target)
    if through_cukiln:
        cukiln.uninstall()  # which waits for the last uploads
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(sys.argv[1] == "cukiln", int(sys.argv[2]))
