"""Times the first call of a compiled language model: compiled_model MODEL TASK MODE.

MODEL is `own` or a name for transformers. It runs on the GPU if there is one.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.nn import functional

_WORDS, _WIDTH, _HEADS, _LAYERS = 1024, 128, 4, 2
_BATCH, _LENGTH = 2, 64


def own_model() -> tuple[Any, Callable[[Any], Any]]:
    layer = torch.nn.TransformerEncoderLayer(
        _WIDTH, _HEADS, 4 * _WIDTH, 0, "gelu", batch_first=True, norm_first=True
    )
    model = torch.nn.Sequential(
        torch.nn.Embedding(_WORDS, _WIDTH),
        torch.nn.TransformerEncoder(layer, _LAYERS, enable_nested_tensor=False),
        torch.nn.Linear(_WIDTH, _WORDS),
    )
    return model, lambda words: functional.cross_entropy(model(words).mT, words)


def public_model(name: str) -> tuple[Any, Callable[[Any], Any]]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name)
    return model, lambda words: model(words, labels=words, use_cache=False).loss


def main(name: str, task: str, mode: str) -> None:
    torch.manual_seed(0)
    model, loss_of = own_model() if name == "own" else public_model(name)
    model.to(device := "cuda" if torch.cuda.is_available() else "cpu")
    words = torch.randint(_WORDS, (_BATCH, _LENGTH)).to(device)
    torch.set_grad_enabled(task == "training")

    def step(function: Callable[[Any], Any]) -> list[float]:
        model.zero_grad()
        if (loss := function(words)).requires_grad:
            loss.backward()
        gradient = next(model.parameters()).grad
        return [loss.item(), 0 if gradient is None else gradient.norm().item()]

    step(loss_of)  # loads the libraries that eager and compiled code both call
    compiled = torch.compile(loss_of, mode=mode)
    started = time.perf_counter()
    results = step(compiled)
    seconds = time.perf_counter() - started
    print(json.dumps([seconds, counters["inductor"]["fxgraph_cache_miss"], *results]))


if __name__ == "__main__":
    main(*sys.argv[1:])
