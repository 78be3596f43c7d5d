"""Times all of torch.compile for a run's summary, whatever part of it is shared."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from cukiln_compilers.framework import Cache, Work
from cukiln_compilers.inductor.request import ROUTE
from cukiln_compilers.replacing import wrap
from cukiln_core import log
from cukiln_core.replies import Failure

# By the name of PyTorch's trigger. To record a CUDA graph is no compile.
_COMPILES = {"DYNAMO": "a graph", "LAZY_BACKWARD": "a backward graph"}
_BACK_END = "OutputGraph.call_user_compiler"  # among Dynamo's timers


def time_compiles(cache: Cache, undo: contextlib.ExitStack) -> None:
    """Notes the wait for each of Dynamo's compiles.

    A callback would be simpler, but `torch._dynamo.reset` removes those.
    """
    from torch._dynamo.callback import CompilationCallbackHandler

    wrap(
        CompilationCallbackHandler, "install_callbacks", functools.partial(_compiling, cache), undo
    )


def time_tuning(cache: Cache, undo: contextlib.ExitStack) -> None:
    """Notes the wait for each of Inductor's tunings.

    Inductor tunes a kernel at its first launch, when the compile of its graph is over.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def tune(stock: Any, *given: Any, **named: Any) -> Any:
        with cache.waiting("the tuning of a kernel", ROUTE):
            return stock(*given, **named)

    for name in ("autotune_to_one_config", "coordinate_descent_tuning"):
        wrap(CachingAutotuner, name, tune, undo)


@contextlib.contextmanager
def _compiling(cache: Cache, stock: Any, handler: Any, trigger: Any, *rest: Any) -> Iterator[None]:
    if not (name := _COMPILES.get(trigger.name)):
        with stock(handler, trigger, *rest):
            yield
        return
    work, earlier_seconds = Work.begin(name, ROUTE, "graph"), _seconds_in_back_ends()
    try:
        with cache.waiting(name, ROUTE), stock(handler, trigger, *rest):
            yield
    except torch._dynamo.exc.ShortenTraceback as error:  # Dynamo recovers from its other errors
        # The rest may quote the graph, which the user has not agreed to share.
        cache.count_failure(work, None, Failure(ROUTE, type(error).__name__))
        raise
    finally:
        if trigger.name == "DYNAMO":
            back_end_seconds = _seconds_in_back_ends() - earlier_seconds
            cache.count_unsaved("tracing", max(0, work.seconds - back_end_seconds))


def _seconds_in_back_ends() -> float:
    with log.swallowing("reading Dynamo's timers"):
        return float(sum(torch._dynamo.utils.compilation_time_metrics.get(_BACK_END, ())))
    return 0
