"""Causal flash attention with grouped key-value heads: softmax without the full score matrix."""

import math
from typing import TypeAlias

import cuda.tile as ct
import numpy as np

from examples.example import Array, Case, Example, normal
from examples.normalization import reference_softmax

Size: TypeAlias = ct.Constant[int]
LOG2_E = math.log2(math.e)
BATCH, HEADS, KEY_HEADS, LENGTH, DEPTH = 2, 4, 2, 512, 64


def load_rows(x: ct.Array, batch: int, head: int, block: int, rows: int, depth: int) -> ct.Tile:
    tile = ct.load(
        x, (batch, head, block, 0), (1, 1, rows, depth), padding_mode=ct.PaddingMode.ZERO
    )
    return tile.reshape((rows, depth))


@ct.kernel(occupancy=2)
def flash_attention(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    out: ct.Array,
    scale: float,
    GROUP: Size,
    TQ: Size,
    TK: Size,
    D: Size,
) -> None:
    block, head, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    queries = load_rows(q, batch, head, block, TQ, D)
    query_at = block * TQ + ct.arange(TQ, dtype=ct.int32)[:, None]
    peak = ct.full((TQ, 1), -math.inf, ct.float32)
    mass = ct.zeros((TQ, 1), ct.float32)
    mixed = ct.zeros((TQ, D), ct.float32)

    for step in range(ct.cdiv(min((block + 1) * TQ, k.shape[2]), TK)):
        keys = load_rows(k, batch, head // GROUP, step, TK, D)
        scores = ct.mma(queries, keys.transpose(), ct.zeros((TQ, TK), ct.float32))
        key_at = step * TK + ct.arange(TK, dtype=ct.int32)[None, :]
        scores = ct.where(key_at <= query_at, scores * (scale * LOG2_E), -math.inf)

        new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True))
        weights = ct.exp2(scores - new_peak)
        fade = ct.exp2(peak - new_peak)
        mass = mass * fade + ct.sum(weights, axis=1, keepdims=True)
        values = load_rows(v, batch, head // GROUP, step, TK, D)
        mixed = ct.mma(weights.astype(v.dtype), values, mixed * fade)
        peak = new_peak

    ct.store(out, (batch, head, block, 0), (mixed / mass).astype(out.dtype).reshape((1, 1, TQ, D)))


def _case(random: np.random.Generator) -> Case:
    q = normal(random, BATCH, HEADS, LENGTH, DEPTH, dtype=np.float16)
    k, v = (normal(random, BATCH, KEY_HEADS, LENGTH, DEPTH, dtype=np.float16) for _ in range(2))
    out, group, scale = np.zeros_like(q), HEADS // KEY_HEADS, DEPTH**-0.5

    def expected() -> Array:
        keys, values = (x.repeat(group, axis=1).astype(np.float32) for x in (k, v))
        scores = q.astype(np.float32) @ keys.swapaxes(2, 3) * scale
        visible = np.tri(LENGTH, dtype=bool)
        return np.asarray(reference_softmax(np.where(visible, scores, -np.inf)) @ values)

    arguments = (q, k, v, out, scale, group, 64, 64, DEPTH)
    return Case((LENGTH // 64, HEADS, BATCH), arguments, out, expected)


EXAMPLES = [Example("flash_attention", flash_attention, _case, tolerance=3e-3)]
