"""Sends all the configs of an `exhaustive_search` ahead, and then lets cuda-tile run the search.

Each config is captured right after its own factory and hints have run, as it would be compiled, so
a factory may change what the next one's kernel reads.
"""

from collections.abc import Callable
from typing import Any

from cukiln import _log
from cukiln._compile.kernel_calls import Finish
from cukiln._tasks import TaskPool
from cukiln_compilers.cutile.adapter import kernels
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted

Start = Callable[[KernelCall, Wanted, TaskPool | None], Finish]


def search_ahead(search: Callable[..., Any], given: dict[str, Any], start: Start) -> Any:
    """`given` holds the search's arguments by name."""
    if not len(given["search_space"]):
        return search(**given)
    space, candidates = list(given["search_space"]), []
    with TaskPool() as pool:
        for config in space:
            try:
                kernel = _kernel_for(config, given["kernel"], given.get("hints_fn"))
            except Exception as error:  # cuda-tile would meet it only after the earlier configs
                _log.swallow(error, "making a config's kernel")
                candidates.append(error)
                break
            candidates.append(_sent_ahead(kernel, config, given, start, pool))
        in_order = iter(candidates)

        def next_kernel(_: Any) -> Any:
            if isinstance(candidate := next(in_order), Exception):
                raise candidate
            return candidate

        return search(**given | {"search_space": space, "kernel": next_kernel, "hints_fn": None})


def _kernel_for(config: Any, kernel: Any, hints_fn: Any) -> Any:
    base = kernel if kernels.is_kernel(kernel) else kernel(config)
    return base.replace_hints(**hints_fn(config) if hints_fn is not None else {})


def _sent_ahead(
    kernel: Any, config: Any, given: dict[str, Any], start: Start, pool: TaskPool
) -> Any:
    started: list[tuple[KernelCall, Finish]] = []
    # Whatever fails here fails again in the search, which records it against the config.
    with _log.swallowing("sending a config ahead"):
        call = kernels.call_for_launch(given["stream"], kernel, given["args_fn"](config))
        started.append((call, start(call, Wanted(), pool)))

    def compile_when_launched(call: KernelCall) -> Compiled:
        is_started = started and started[0][0] == call
        return (started.pop()[1] if is_started else start(call, Wanted(), None))()[0]

    return kernels.compiled_by(kernel, compile_when_launched)
