"""Lets a program keep its autograd graph, though the machine that shared its trace did not.

Inductor may overwrite the tensors that a forward graph has saved. AOTAutograd forbids that if the
first backward pass retains the graph, but a trace is loaded before that is known.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.utils import clone_preserve_strides


def protect_saved_tensors(trace: Any) -> None:
    if not (trace.compiled_bw and (donated := trace.runtime_metadata.bw_donated_idxs)):
        return
    trace.runtime_metadata.bw_donated_idxs = []  # or AOTAutograd would refuse to retain the graph
    finish_loading = trace.compiled_bw.post_compile
    trace.compiled_bw.post_compile = lambda *given: _copying(donated, finish_loading(*given))


def _copying(donated: Sequence[int], backward: Any) -> Any:
    @functools.wraps(backward)
    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for index in donated:
                inputs[index] = clone_preserve_strides(inputs[index])
        return backward(inputs)

    return torch._dynamo.disable(run)
