"""Seconds to compile the kernels of some operators of liger-kernel and fla-core.

The operators run first, on CPU tensors, and each launch only notes what it would compile. The
argument is `stock`, or when cuKiln is installed: `early`, before the libraries are imported, as
under `cukiln run`; or `late`, so that its imports and its hash of Triton are timed too.
"""

import importlib
import sys
import time
import types
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner

_TARGET = GPUTarget("cuda", 90, 32)


def _new(*shape: int) -> Any:
    return torch.zeros(*shape, dtype=torch.bfloat16, requires_grad=True)


def _run_liger() -> list[Any]:
    from liger_kernel.ops import (
        cross_entropy,
        geglu,
        group_norm,
        jsd,
        kl_div,
        layer_norm,
        rms_norm,
        rope,
        softmax,
        swiglu,
    )

    rows, weight, labels = _new(8, 1024), _new(1024), torch.zeros(8, dtype=torch.long)
    heads, angles = _new(1, 4, 16, 64), _new(1, 16, 64)
    return [
        rms_norm.LigerRMSNormFunction.apply(rows, weight, 1e-6),
        layer_norm.LigerLayerNormFunction.apply(rows, weight, weight, 1e-6),
        group_norm.LigerGroupNormFunction.apply(_new(2, 8, 64), _new(8), _new(8), 8, 2, 1e-6),
        swiglu.LigerSiLUMulFunction.apply(rows, rows),
        geglu.LigerGELUMulFunction.apply(rows, rows),
        softmax.LigerSoftmaxFunction.apply(rows),
        rope.LigerRopeFunction.apply(heads, heads, angles, angles)[0],
        cross_entropy.LigerCrossEntropyFunction.apply(rows, labels, None)[0],
        kl_div.LigerKLDivLossFunction.apply(rows, rows),
        jsd.LigerJSDFunction.apply(rows, rows),
    ]


def _run_fla() -> list[Any]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    heads, gates = _new(1, 256, 2, 64), _new(1, 256, 2)
    fused_recurrent_gated_delta_rule(heads, heads, heads, g=gates.float(), beta=gates)
    return [chunk_gated_delta_rule(heads, heads, heads, gates.float(), gates)[0]]


def _launches() -> list[tuple[Any, dict[str, Any]]]:
    """Gives the source and the options of each, with the first config of a tuned kernel."""
    found = {}

    def note(function: Any, key: Any, signature: Any, _: int, constants: Any, *rest: Any) -> None:
        options, attributes, _warmup = rest
        source = function.ASTSource(function, signature, constants, attributes)
        found[id(function), key] = source, vars(options)

    def run_first(tuner: Any, *given: Any, **named: Any) -> None:
        tuner.fn.run(*given, **named, **tuner.configs[0].all_kwargs())

    # fla looks for a GPU as it is imported, so the driver comes after it.
    importlib.import_module("fla.ops")
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: _TARGET,
        )
    )
    triton.JITFunction._do_compile, Autotuner.run = note, run_first
    for output in (*_run_liger(), *_run_fla()):
        output.sum().backward()
    return [*found.values()]


def _install() -> None:
    import cukiln

    cukiln.install()


def main(way: str) -> None:
    if way == "early":
        _install()
    launches = _launches()
    started = time.perf_counter()
    if way == "late":
        _install()
    for source, options in launches:
        triton.compile(source, _TARGET, options)
    print([len(launches), time.perf_counter() - started])


if __name__ == "__main__":
    main(sys.argv[1])
