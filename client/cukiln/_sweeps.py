"""Sends all the configs of an `exhaustive_search` ahead, and then lets cuda-tile run the search.

Each config is captured right after its own factory and hints have run, as it would be compiled, so
a factory may change what the next one's kernel reads.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from cukiln._ahead import Ahead
from cukiln._kernels import KernelCompile
from cukiln_worker.compilers.cutile import kernels
from cukiln_worker.compilers.cutile.calls import KernelCall
from cukiln_worker.compilers.cutile.entry_points import Compiled

Prepare = Callable[[KernelCall], KernelCompile]


def search_ahead(search: Callable[..., Any], given: dict[str, Any], prepare: Prepare) -> Any:
    """`given` holds the search's arguments by name."""
    if not len(given["search_space"]):
        return search(**given)
    space, candidates = list(given["search_space"]), []
    with Ahead() as ahead:
        for config in space:
            try:
                kernel = _kernel_for(config, given["kernel"], given.get("hints_fn"))
            except Exception as error:  # cuda-tile would meet it only after the earlier configs
                candidates.append(error)
                break
            candidates.append(_sent_ahead(kernel, config, given, prepare, ahead))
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
    kernel: Any, config: Any, given: dict[str, Any], prepare: Prepare, ahead: Ahead
) -> Any:
    prepared: list[tuple[KernelCall, KernelCompile]] = []
    # Whatever fails here fails again in the search, which records it against the config.
    with contextlib.suppress(Exception):
        call = kernels.call_for_launch(given["stream"], kernel, given["args_fn"](config))
        prepared.append((call, prepare(call)))
        prepared[0][1].send_ahead(ahead)

    def compile_when_launched(call: KernelCall) -> Compiled:
        is_prepared = prepared and prepared[0][0] == call
        return (prepared.pop()[1] if is_prepared else prepare(call)).finish()[0]

    return kernels.compiled_by(kernel, compile_when_launched)
