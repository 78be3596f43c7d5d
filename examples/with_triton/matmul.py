"""A half-precision product of square matrices, autotuned over its tile sizes."""

from typing import Any

import triton
import triton.language as tl

SIGNATURE = dict.fromkeys(("a", "b", "out"), "*fp16") | {"size": "i32"}
SIGNATURE |= dict.fromkeys(("TILE", "STEP"), "constexpr")
CONSTANTS = [{"TILE": tile, "STEP": step} for tile in (32, 64) for step in (32, 64)]


@triton.jit
def kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(a + rows * size + inner[None, :])
        right = tl.load(b + inner[:, None] * size + columns)
        total = tl.dot(left, right, total)
    tl.store(out + rows * size + columns, total.to(tl.float16))


tuned = triton.autotune([triton.Config(each) for each in CONSTANTS], key=["size"])(kernel)


def run(torch: Any) -> tuple[Any, Any]:
    """The result, and what it should be."""
    a, b = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.float16) / 8
    out = torch.empty_like(a)
    tuned[lambda chosen: (1024 // chosen["TILE"],) * 2](a, b, out, 1024)
    return out, a @ b
