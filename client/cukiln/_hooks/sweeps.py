"""Sends all the configs of an `exhaustive_search` ahead, and then lets cuda-tile run the search.

The program's functions run here in cuda-tile's order, and each config is captured right after its
own have run, so they may change what the next one's kernel reads. What they raise is kept, and is
raised where cuda-tile would have met it.
"""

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


class Candidate:
    """One config, with its compile begun."""

    def __init__(self, config: Any, grid: Any, kernel: Any, start: Start) -> None:
        self.config, self.grid = config, grid
        # A subclass may compile in its own way, so it is left to do so in its turn.
        self.is_plain = kernels.is_plain_kernel(kernel)
        self.kernel = kernels.compiled_by(kernel, self._compile) if self.is_plain else kernel
        self.call: KernelCall | None = None  # None if the arguments cannot be made or launched
        self.argument_error: Exception | None = None
        self.compile_error: Exception | None = None
        self.compile_seconds = 0.0
        self._start = start
        self._finish: Finish | None = None

    def send_ahead(self, stream: Any, args: Any, pool: TaskPool) -> None:
        with _log.swallowing("binding a config's arguments"):  # its launch will fail in this way
            self.call = kernels.call_for_launch(stream, self.kernel, args)
        del args  # or the traceback of an error that is kept would keep them too
        try:
            self._finish = self.call and self._start(self.call, Wanted(), pool)
        except Exception as error:
            _log.swallow(error, "the frontend of a config")
            self.compile_error = error

    def replace_hints(self) -> Any:
        """The search asks this of what a factory gives. The kernel has its hints already."""
        return self.kernel

    def _compile(self, call: KernelCall) -> Compiled:
        asked_at, finish = time.monotonic(), None
        if call == self.call:
            if self.compile_error:
                raise self.compile_error
            finish, self._finish = self._finish, None
        try:
            return (finish or self._start(call, Wanted(), None))()[0]
        finally:
            self.compile_seconds += time.monotonic() - asked_at


class Sweep:
    def __init__(self, search: Callable[..., Any], given: dict[str, Any], start: Start) -> None:
        """`given` holds the search's arguments by name."""
        self._search, self._start = search, start
        self.given = given
        self.space = list(given["search_space"])
        self.candidates: list[Candidate] = []
        self.timing_seconds = 0.0  # once it has run: the search's time, less that of compiling
        self._fatal: Exception | None = None

    @property
    def is_whole(self) -> bool:
        """False if one of the program's functions has raised an error that ends the search."""
        return not self._fatal

    def prepare(
        self, pool: TaskPool, inspect: Callable[[Candidate, Any], None] = lambda *_: None
    ) -> None:
        """`inspect` sees each config with its arguments, before the next config's are made."""
        given = self.given
        kernel, hints_fn = given["kernel"], given.get("hints_fn")
        for config in self.space:
            try:
                grid = given["grid_fn"](config)
                base = kernel if kernels.is_kernel(kernel) else kernel(config)
                hinted = base.replace_hints(**hints_fn(config) if hints_fn is not None else {})
            except Exception as error:
                self._fatal = error
                return
            self.candidates.append(candidate := Candidate(config, grid, hinted, self._start))
            try:
                args = given["args_fn"](config)
            except Exception as error:
                # Its frames would keep alive the arrays that it had made.
                args, candidate.argument_error = None, error.with_traceback(None)
            if candidate.is_plain and not candidate.argument_error:
                candidate.send_ahead(given["stream"], args, pool)
            inspect(candidate, args)
            del args

    def run(self) -> Any:
        """Call `prepare` first."""
        in_order = iter(self.candidates)
        current: Candidate

        def next_grid(_: Any) -> Any:
            nonlocal current
            if not (candidate := next(in_order, None)):
                assert self._fatal
                raise self._fatal
            current = candidate
            return current.grid

        def arguments(config: Any) -> Any:
            # The search drops a config at its first error, before it takes the next.
            error, current.argument_error = current.argument_error, None
            if error:
                raise error
            return self.given["args_fn"](config)

        ours = {"search_space": self.space, "grid_fn": next_grid, "args_fn": arguments}
        ours |= {"kernel": lambda _: current, "hints_fn": None}
        started = time.monotonic()
        try:
            return self._search(**self.given | ours)
        finally:
            compiling = sum(candidate.compile_seconds for candidate in self.candidates)
            self.timing_seconds = max(0, time.monotonic() - started - compiling)
