import triton
import triton.language as tl


@triton.autotune([triton.Config({}, warps) for warps in (4, 1)], ["n"])
@triton.jit
def kernel(x, n):
    tl.store(x, n)
