"""Hooks Inductor's caches. Programs import it without compiling, so most of this waits."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from cukiln_compilers import after_import
from cukiln_compilers.framework import Cache, Served, Work
from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.options import CompileOptions
from cukiln_core import log

if TYPE_CHECKING:
    from cukiln_compilers.inductor.entries import Entries

# `torch.compile` imports the first. Inductor's compile workers import only the second.
_COMPILING, _TUNING = "torch._inductor.compile_fx", "torch._inductor.runtime.autotune_cache"


def attach(cache: Cache, _: CompileOptions, undo: contextlib.ExitStack) -> None:
    if not (cache.shares_graphs or cache.has_summary):
        return
    from cukiln_compilers.inductor.install import pytorch_at

    def after(module: str, hook: Callable[[contextlib.ExitStack], None]) -> None:
        def swallowing_faults() -> None:
            with log.swallowing("hooking torch.compile"), contextlib.ExitStack() as hooks:
                hook(hooks)
                undo.push(hooks.pop_all())

        undo.callback(after_import(module, swallowing_faults))

    if cache.has_summary:
        from cukiln_compilers.inductor.waits import time_compiles, time_tuning

        after("torch._dynamo.callback", functools.partial(time_compiles, cache))
        after("torch._inductor.runtime.triton_heuristics", functools.partial(time_tuning, cache))
    toolkit, imported_at = pytorch_at(os.path.dirname(str(torch.__file__))), time.time()
    if toolkit and cache.shares_graphs:
        from cukiln_compilers.inductor.compiler import INDUCTOR
        from cukiln_compilers.inductor.entries import Entries

        entries = Entries(cache, INDUCTOR, toolkit)
        after(_TUNING, functools.partial(_share_configs, entries))
        after(_COMPILING, functools.partial(_share_graphs, entries, imported_at))
    elif toolkit:
        after(_COMPILING, functools.partial(_time_savings, cache, imported_at))
    elif cache.shares_graphs:
        after(_COMPILING, lambda _: _stand_aside(cache))


def _share_configs(entries: "Entries", undo: contextlib.ExitStack) -> None:
    from cukiln_compilers.inductor.configs import share_configs

    share_configs(entries, undo)


def _share_graphs(entries: "Entries", imported_at: float, undo: contextlib.ExitStack) -> None:
    entries.cache.hash_ahead(lambda: entries.toolkit)  # while Dynamo traces
    from cukiln_compilers.inductor.choices import share_choices
    from cukiln_compilers.inductor.descents import share_descents
    from cukiln_compilers.inductor.keys import Keys
    from cukiln_compilers.inductor.sharing import share_graphs

    share_graphs(entries, Keys(entries.cache.memo, imported_at), undo)
    share_choices(entries, undo)
    share_descents(undo)


def _time_savings(cache: Cache, imported_at: float, undo: contextlib.ExitStack) -> None:
    from cukiln_compilers.inductor.savings import time_savings

    time_savings(cache, imported_at, undo)


def _stand_aside(cache: Cache) -> None:
    from cukiln_compilers.inductor.install import SUPPORTED
    from cukiln_compilers.inductor.request import ROUTE

    known = ", ".join(SUPPORTED)
    log.warn(
        f"graphs are shared for PyTorch {known}, not {torch.__version__}; sharing only kernels"
    )
    cache.count(Served.by_stock(InductorReason.UNKNOWN_PYTORCH), Work.begin("", ROUTE, "graph"))
