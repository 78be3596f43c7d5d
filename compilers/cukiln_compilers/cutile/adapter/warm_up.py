"""One compile that pays for the frontend's lazy imports and caches, about 400 ms, in advance."""

from typing import Any

import cuda.tile as ct
from cuda.tile.compilation import ArrayConstraint, CallingConvention, KernelSignature

from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.frontend import run_frontend
from cukiln_compilers.cutile.adapter.versions import SUPPORTED, frontend_version
from cukiln_core.mode import Optimized


def _product(a: Any, b: Any) -> None:
    total = ct.zeros((16, 16), ct.float32)
    for k in range(ct.num_tiles(a, 1, (16, 16))):
        tile = ct.load(a, (ct.bid(0), k), (16, 16))
        total = ct.mma(tile, tile, total)
    ct.store(b, (ct.bid(0), 0), ct.exp(total - ct.max(total, axis=1, keepdims=True)))


def warm_up() -> None:
    matrix = ArrayConstraint(
        ct.float32,
        2,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
    )
    signature = KernelSignature([matrix, matrix], CallingConvention.cutile_python_v1())
    call = KernelCall.of_kernel(ct.kernel(_product), signature, "sm_90")
    run_frontend(call, Optimized(3, True), SUPPORTED[frontend_version()][0])
