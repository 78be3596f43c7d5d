"""Half-precision matrix products: one block for each tile, and a fixed number of blocks."""

from typing import TypeAlias

import cuda.tile as ct
import numpy as np

from examples.example import Case, Example, normal

Size: TypeAlias = ct.Constant[int]
# Blocks that run together cover a band of this many tile rows, and so share B's tiles in L2.
BAND = 8
M, N, K = 1280, 640, 512


def swizzle(number: int, rows: int, columns: int) -> tuple[int, int]:
    band_start = number // (BAND * columns) * BAND
    band_rows = min(rows - band_start, BAND)
    within_band = number % (BAND * columns)
    return band_start + within_band % band_rows, within_band // band_rows


def product_tile(
    a: ct.Array, b: ct.Array, row: int, column: int, tm: int, tn: int, tk: int
) -> ct.Tile:
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.num_tiles(a, 1, (tm, tk))):
        left = ct.load(a, (row, k), (tm, tk), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (k, column), (tk, tn), padding_mode=ct.PaddingMode.ZERO)
        total = ct.mma(left, right, total)
    return total


@ct.kernel(num_ctas=ct.ByTarget(sm_100=2))
def swizzled_matmul(a: ct.Array, b: ct.Array, out: ct.Array, TM: Size, TN: Size, TK: Size) -> None:
    row, column = swizzle(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))
    ct.store(out, (row, column), product_tile(a, b, row, column, TM, TN, TK).astype(out.dtype))


@ct.kernel
def persistent_matmul(
    a: ct.Array, b: ct.Array, out: ct.Array, TM: Size, TN: Size, TK: Size
) -> None:
    rows, columns = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)
    for number in range(ct.bid(0), rows * columns, ct.num_blocks(0)):
        row, column = swizzle(number, rows, columns)
        ct.store(out, (row, column), product_tile(a, b, row, column, TM, TN, TK).astype(out.dtype))


def _case(random: np.random.Generator, blocks: int) -> Case:
    a, b = normal(random, M, K, dtype=np.float16), normal(random, K, N, dtype=np.float16)
    out = np.zeros((M, N), np.float16)
    arguments = (a, b, out, 128, 128, 64)
    return Case((blocks,), arguments, out, lambda: a.astype(np.float32) @ b.astype(np.float32))


EXAMPLES = [
    Example("swizzled_matmul", swizzled_matmul, lambda r: _case(r, M // 128 * N // 128), 2e-3),
    Example("persistent_matmul", persistent_matmul, lambda r: _case(r, 12), 2e-3),
]
