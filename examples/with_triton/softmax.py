"""A softmax of each row, with one program for each."""

from typing import Any

import triton
import triton.language as tl

SIGNATURE = {"source": "*fp32", "out": "*fp32", "columns": "i32", "WIDTH": "constexpr"}
CONSTANTS = [{"WIDTH": 1024}]


@triton.jit
def kernel(source: tl.tensor, out: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, WIDTH)
    at, is_inside = tl.program_id(0) * columns + column, column < columns
    row = tl.load(source + at, is_inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), is_inside)


def run(torch: Any) -> tuple[Any, Any]:
    """The result, and what it should be."""
    source = torch.randn(512, 1000, device="cuda")
    out = torch.empty_like(source)
    kernel[(512,)](source, out, 1000, WIDTH=1024)
    return out, source.softmax(1)
