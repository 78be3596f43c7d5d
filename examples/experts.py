"""A mixture-of-experts layer: each token goes through the gated projection of its chosen experts.

The host sorts (token, choice) slots by expert and pads each expert's run to whole tiles, so one
block multiplies by one expert's weights.
"""

from typing import TypeAlias

import cuda.tile as ct
import numpy as np

from examples.example import Array, Case, Example, normal

Size: TypeAlias = ct.Constant[int]
TOKENS, CHOICES, EXPERTS, HIDDEN, WIDTH, TILE = 192, 2, 4, 256, 128, 64


def silu(x: ct.Tile) -> ct.Tile:
    return x / (1 + ct.exp(-x))


@ct.kernel
def mixture_of_experts(
    tokens: ct.Array,
    gate: ct.Array,
    up: ct.Array,
    sorted_slots: ct.Array,
    expert_of_block: ct.Array,
    routing_weights: ct.Array,
    out: ct.Array,
    TOP_K: Size,
    T: Size,
) -> None:
    block, column = ct.bid(0), ct.bid(1)
    slots = ct.load(sorted_slots, (block,), (T,))[:, None]
    expert = ct.load(expert_of_block, (block,), ())
    lanes = ct.arange(T, dtype=ct.int32)[None, :]

    gated = ct.zeros((T, T), ct.float32)
    lifted = ct.zeros((T, T), ct.float32)
    for k in range(ct.num_tiles(tokens, 1, (T, T))):
        # A padding slot is out of range, so it gathers zeros and scatters nothing.
        rows = ct.gather(tokens, (slots // TOP_K, k * T + lanes))
        gated = ct.mma(rows, ct.load(gate, (expert, k, column), (1, T, T)).reshape((T, T)), gated)
        lifted = ct.mma(rows, ct.load(up, (expert, k, column), (1, T, T)).reshape((T, T)), lifted)

    result = silu(gated) * lifted * ct.gather(routing_weights, slots)
    ct.scatter(out, (slots, column * T + lanes), result.astype(out.dtype))


def _sort_by_expert(chosen: Array) -> tuple[Array, Array]:
    runs = [np.flatnonzero(chosen == expert) for expert in range(EXPERTS)]
    padded = [np.pad(run, (0, -len(run) % TILE), constant_values=len(chosen)) for run in runs]
    expert_of_block = np.repeat(np.arange(EXPERTS), [len(run) // TILE for run in padded])
    return np.concatenate(padded).astype(np.int32), expert_of_block.astype(np.int32)


def _case(random: np.random.Generator) -> Case:
    tokens = normal(random, TOKENS, HIDDEN, dtype=np.float16) / 16
    gate, up = (normal(random, EXPERTS, HIDDEN, WIDTH, dtype=np.float16) for _ in range(2))
    chosen = normal(random, TOKENS, EXPERTS).argsort(axis=1)[:, :CHOICES].ravel()
    weights = random.random(len(chosen), dtype=np.float32)
    slots, expert_of_block = _sort_by_expert(chosen)
    out = np.zeros((len(chosen), WIDTH), np.float16)

    def expected() -> Array:
        rows = tokens.repeat(CHOICES, axis=0).astype(np.float32)
        gated, lifted = (np.einsum("sh,shw->sw", rows, matrix[chosen]) for matrix in (gate, up))
        return np.asarray(gated / (1 + np.exp(-gated)) * lifted * weights[:, None])

    arguments = (tokens, gate, up, slots, expert_of_block, weights, out, CHOICES, TILE)
    return Case((len(expert_of_block), WIDTH // TILE), arguments, out, expected)


EXAMPLES = [Example("mixture_of_experts", mixture_of_experts, _case, tolerance=3e-3)]
