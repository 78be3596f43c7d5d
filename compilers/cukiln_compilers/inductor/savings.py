"""Times the work that `--share-graphs` would save a new machine, in a run without it.

It looks only at what PyTorch's own caches have missed, so it costs a warm start nothing.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import compile_fx
from torch._inductor.codecache import FxGraphCache
from torch._inductor.runtime.autotune_cache import AutotuneCache

from cukiln_compilers.framework import Cache
from cukiln_compilers.inductor.calls import compilers_of, graph_of, is_hit
from cukiln_compilers.inductor.keys import Keys, reason_to_stand_aside
from cukiln_compilers.inductor.nodes import Nodes
from cukiln_compilers.replacing import wrap
from cukiln_core import log


def time_savings(cache: Cache, imported_at: float, undo: contextlib.ExitStack) -> None:
    savings = _Savings(cache, Keys(cache.memo, imported_at))
    wrap(AOTAutogradCache, "try_load", savings.look_up_trace, undo)
    wrap(compile_fx, "fx_codegen_and_compile", savings.compile_graph, undo)
    wrap(FxGraphCache, "_save_graph", savings.save_graph, undo)
    wrap(AutotuneCache, "save", savings.save_config, undo)


class _Savings:
    def __init__(self, cache: Cache, keys: Keys) -> None:
        self._cache, self._keys = cache, keys
        self._tracing_since: float | None = None  # if the latest trace could be shared
        self._seconds = 0.0  # of the latest graph. They count only if PyTorch caches it

    def look_up_trace(self, stock: Any, module: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        found, self._tracing_since = stock(module, inputs, *rest, **named), None
        caller = sys._getframe(2)

        def check(nodes: Nodes) -> None:
            self._keys.check_trace(nodes, rest[0], compilers_of(caller))

        if not is_hit(found) and _could_share(graph_of(module), inputs, check):
            self._tracing_since = time.monotonic()
        return found

    def compile_graph(self, stock: Any, graph: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        since, self._tracing_since = self._tracing_since, None
        tracing_seconds = time.monotonic() - since if since else 0
        check = functools.partial(self._keys.check_graph, options=options.values())
        could_share, began_at = _could_share(graph, inputs, check), time.monotonic()
        compiled = stock(graph, inputs, *rest, **options)
        self._seconds = tracing_seconds + time.monotonic() - began_at if could_share else 0
        return compiled

    def save_graph(self, stock: Any, *given: Any, **named: Any) -> Any:
        if self._seconds:
            self._cache.count_unsaved("graphs", self._seconds)
        return stock(*given, **named)

    def save_config(
        self, stock: Any, cache: Any, config: Any, nanoseconds: int, **named: Any
    ) -> Any:
        # The time of a descent includes that of the sweep, which has been counted.
        self._cache.count_unsaved("graphs", (nanoseconds - vars(cache).get("counted", 0)) / 1e9)
        vars(cache)["counted"] = nanoseconds
        return stock(cache, config, nanoseconds, **named)


def _could_share(graph: Any, inputs: Any, check: Callable[[Nodes], object]) -> bool:
    with log.swallowing("finding out whether a graph could be shared"):
        check(nodes := Nodes(graph, inputs))
        return not reason_to_stand_aside(nodes)
    return False
