"""Kernels that reduce each row and then rescale it: softmax, layer norm and RMS norm."""

import cuda.tile as ct
import numpy as np

from examples.example import Array, Case, Example, normal

ROWS, COLUMNS, EPSILON = 128, 1008, 1e-5


@ct.kernel(occupancy=4)
def softmax(x: ct.Array, out: ct.Array, TILE: ct.Constant[int]) -> None:
    for row in range(ct.bid(0), x.shape[0], ct.num_blocks(0)):
        logits = ct.load(x, (row, 0), (1, TILE), padding_mode=ct.PaddingMode.NEG_INF)
        weights = ct.exp(logits - ct.max(logits, axis=1, keepdims=True))
        ct.store(out, (row, 0), weights / ct.sum(weights, axis=1, keepdims=True))


def load_chunk(x: ct.Array, row: int, chunk: int, width: int) -> ct.Tile:
    tile = ct.load(x, (row, chunk), (1, width), padding_mode=ct.PaddingMode.ZERO)
    return tile.astype(ct.float32)


@ct.kernel
def layer_norm(
    x: ct.Array, gain: ct.Array, bias: ct.Array, out: ct.Array, eps: float, TILE: ct.Constant[int]
) -> None:
    row, columns = ct.bid(0), x.shape[1]
    chunks = ct.num_tiles(x, 1, (1, TILE))
    total = ct.zeros((1, TILE), ct.float32)
    for chunk in range(chunks):
        total += load_chunk(x, row, chunk, TILE)
    mean = ct.sum(total) / columns

    squares = ct.zeros((1, TILE), ct.float32)
    for chunk in range(chunks):
        inside = chunk * TILE + ct.arange(TILE, dtype=ct.int32) < columns
        centred = ct.where(inside, load_chunk(x, row, chunk, TILE) - mean, 0.0)
        squares += centred * centred
    scale = ct.rsqrt(ct.sum(squares) / columns + eps)

    for chunk in range(chunks):
        normalized = (load_chunk(x, row, chunk, TILE) - mean) * scale
        result = normalized * ct.load(gain, (chunk,), (TILE,)) + ct.load(bias, (chunk,), (TILE,))
        ct.store(out, (row, chunk), result.astype(out.dtype))


@ct.kernel
def rms_norm(
    x: ct.Array, gain: ct.Array, out: ct.Array, eps: float, TILE: ct.Constant[int]
) -> None:
    row = ct.bid(0)
    chunks = ct.num_tiles(x, 1, (1, TILE))
    squares = ct.zeros((1, TILE), ct.float32)
    for chunk in range(chunks):
        values = load_chunk(x, row, chunk, TILE)
        squares += values * values
    scale = ct.rsqrt(ct.sum(squares) / x.shape[1] + eps)
    for chunk in range(chunks):
        result = load_chunk(x, row, chunk, TILE) * scale * ct.load(gain, (chunk,), (TILE,))
        ct.store(out, (row, chunk), result.astype(out.dtype))


def reference_softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _softmax_case(random: np.random.Generator) -> Case:
    x = 4 * normal(random, ROWS, COLUMNS)
    out = np.zeros_like(x)
    return Case((48,), (x, out, 1024), out, lambda: reference_softmax(x))


def _layer_norm_case(random: np.random.Generator) -> Case:
    x, gain, bias = normal(random, ROWS, COLUMNS), normal(random, COLUMNS), normal(random, COLUMNS)
    out = np.zeros_like(x)

    def expected() -> Array:
        spread = np.sqrt(x.var(1, keepdims=True) + EPSILON)
        return np.asarray((x - x.mean(1, keepdims=True)) / spread * gain + bias)

    return Case((ROWS,), (x, gain, bias, out, EPSILON, 256), out, expected)


def _rms_norm_case(random: np.random.Generator) -> Case:
    x, gain = normal(random, ROWS, COLUMNS), normal(random, COLUMNS)
    out = np.zeros_like(x)

    def expected() -> Array:
        return np.asarray(x / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON) * gain)

    return Case((ROWS,), (x, gain, out, EPSILON, 256), out, expected)


EXAMPLES = [
    Example("softmax", softmax, _softmax_case, tolerance=1e-5),
    Example("layer_norm", layer_norm, _layer_norm_case),
    Example("rms_norm", rms_norm, _rms_norm_case),
]
