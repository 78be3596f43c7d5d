"""Sends all the configs of an `exhaustive_search` ahead, and then lets cuda-tile run the search.

Each config is captured right after its own factory and hints have run, as it would be compiled, so
a factory may change what the next one's kernel reads.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from cukiln import _log
from cukiln._compile.kernel_calls import Finish
from cukiln._tasks import TaskPool
from cukiln_compilers.cutile.adapter import kernels
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted

Start = Callable[[KernelCall, Wanted, TaskPool | None], Finish]


class Sweep:
    def __init__(self, search: Callable[..., Any], given: dict[str, Any], start: Start) -> None:
        """`given` holds the search's arguments by name."""
        self._search, self._start = search, start
        self.given = given
        self.space = list(given["search_space"])
        self.timing_seconds = 0.0  # once it has run: the search's time, less that of compiling

    def run(self) -> Any:
        candidates = []
        with TaskPool() as pool:
            for config in self.space:
                try:
                    kernel = self.kernel_for(config)
                except Exception as error:  # cuda-tile would meet it only after the earlier configs
                    _log.swallow(error, "making a config's kernel")
                    candidates.append(error)
                    break
                candidates.append(self._sent_ahead(kernel, config, pool))
            in_order = iter(candidates)

            def next_kernel(_: Any) -> Any:
                if isinstance(candidate := next(in_order), Exception):
                    raise candidate
                return candidate

            ours = {"search_space": self.space, "kernel": next_kernel, "hints_fn": None}
            started = time.monotonic()
            result = self._search(**self.given | ours)
            self.timing_seconds += time.monotonic() - started
            return result

    def kernel_for(self, config: Any) -> Any:
        kernel, hints_fn = self.given["kernel"], self.given.get("hints_fn")
        base = kernel if kernels.is_kernel(kernel) else kernel(config)
        return base.replace_hints(**hints_fn(config) if hints_fn is not None else {})

    def arguments_for(self, config: Any) -> Any:
        """None if that fails. The search, too, takes any exception for the config's failure."""
        with contextlib.suppress(Exception):
            return self.given["args_fn"](config)
        return None

    def _sent_ahead(self, kernel: Any, config: Any, pool: TaskPool) -> Any:
        started: list[tuple[KernelCall, Finish]] = []
        # Whatever fails here fails again in the search, which records it against the config.
        with _log.swallowing("sending a config ahead"):
            call = kernels.call_for_launch(self.given["stream"], kernel, self.arguments_for(config))
            started.append((call, self._start(call, Wanted(), pool)))

        def compile_when_launched(call: KernelCall) -> Compiled:
            is_started, asked_at = started and started[0][0] == call, time.monotonic()
            try:
                return (started.pop()[1] if is_started else self._start(call, Wanted(), None))()[0]
            finally:
                self.timing_seconds -= time.monotonic() - asked_at

        return kernels.compiled_by(kernel, compile_when_launched)
