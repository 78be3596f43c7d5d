"""Reads what a call into one of PyTorch's caches is about."""

import os
from types import FrameType
from typing import Any

import torch

from cukiln_compilers.inductor.foreign import PACKAGE

_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn")


def graph_of(module: Any) -> Any:
    return module.gm if isinstance(module, torch._dynamo.utils.GmWrapper) else module


def name_of_frame() -> str:
    """Names the compiled function in a way that outlasts a move or an edit."""
    context = torch._guards.TracingContext.try_get()
    traced = getattr(context, "traced_code", ())
    # Dynamo enters a module through a wrapper of PyTorch's.
    of_the_program = (code for code in traced if not code.co_filename.startswith(PACKAGE))
    if not (code := next(of_the_program, None) or next(iter(traced[1:] or traced), None)):
        return "graph"
    return f"{os.path.basename(code.co_filename)}:{code.co_qualname}"


def compilers_of(caller: FrameType) -> list[Any]:
    """Gives the functions that a hit on a trace would skip, which may be the program's own.

    AOTAutograd does not pass them to its cache, so they are read from its frame.
    """
    given = [caller.f_locals[name] for name in _COMPILERS]
    return given + [getattr(each, "compiler_fn", None) for each in given]


def is_hit(looked_up: Any) -> bool:
    """Says whether AOTAutograd's lookup has found a trace.

    Later releases give a trace's settings back beside it.
    """
    return (looked_up[0] if isinstance(looked_up, tuple) else looked_up) is not None
