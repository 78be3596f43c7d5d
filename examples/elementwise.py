"""Kernels bound by memory: vector add, transpose, and a gated activation."""

import math

import cuda.tile as ct
import numpy as np

from examples.example import Array, Case, Example, normal

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


@ct.kernel
def vector_add(a: ct.Array, b: ct.Array, out: ct.Array, TILE: ct.Constant[int]) -> None:
    at = (ct.bid(0),)
    ct.store(out, at, ct.load(a, at, (TILE,)) + ct.load(b, at, (TILE,)))


@ct.kernel
def transpose(x: ct.Array, out: ct.Array, TILE: ct.Constant[int]) -> None:
    row, column = ct.bid(0), ct.bid(1)
    ct.store(out, (column, row), ct.transpose(ct.load(x, (row, column), (TILE, TILE))))


def gelu(x: ct.Tile) -> ct.Tile:
    inner = GELU_SCALE * (x + GELU_CUBIC * x * x * x)
    return 0.5 * x * (1 + ct.tanh(inner))


@ct.kernel
def geglu(gate: ct.Array, up: ct.Array, out: ct.Array, TILE: ct.Constant[int]) -> None:
    at = (ct.bid(0), ct.bid(1))
    activated = gelu(ct.load(gate, at, (1, TILE)).astype(ct.float32))
    ct.store(out, at, (activated * ct.load(up, at, (1, TILE))).astype(out.dtype))


def _vector_add_case(random: np.random.Generator) -> Case:
    a, b, out = normal(random, 100_000), normal(random, 100_000), np.zeros(100_000, np.float32)
    return Case((ct.cdiv(len(a), 1024),), (a, b, out, 1024), out, lambda: a + b)


def _transpose_case(random: np.random.Generator) -> Case:
    x, out = normal(random, 400, 272), np.zeros((272, 400), np.float32)
    return Case((ct.cdiv(400, 64), ct.cdiv(272, 64)), (x, out, 64), out, lambda: x.T)


def _geglu_case(random: np.random.Generator) -> Case:
    gate, up = (normal(random, 64, 2048, dtype=np.float16) for _ in range(2))
    out = np.zeros_like(gate)

    def expected() -> Array:
        x = gate.astype(np.float64)
        return np.asarray(0.5 * x * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x**3))) * up)

    return Case((64, 2), (gate, up, out, 1024), out, expected)


EXAMPLES = [
    Example("vector_add", vector_add, _vector_add_case),
    Example("transpose", transpose, _transpose_case),
    Example("geglu", geglu, _geglu_case, tolerance=2e-3),
]
