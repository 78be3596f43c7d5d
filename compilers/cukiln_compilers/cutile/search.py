"""Sends all the configs of an `exhaustive_search` ahead, and then lets cuda-tile run the search.

The program's functions run here in cuda-tile's order, and each config is captured right after its
own have run, so they may change what the next one's kernel reads. What they raise is kept, and is
raised where cuda-tile would have met it.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from cukiln_compilers.cutile.adapter import kernels
from cukiln_compilers.cutile.adapter.entry_points import is_launch_wrapped
from cukiln_compilers.cutile.candidates import Candidate
from cukiln_compilers.cutile.compilation import kernel_selector
from cukiln_compilers.cutile.kernel_compile import KernelCompile
from cukiln_compilers.cutile.search_records import SearchRecords
from cukiln_compilers.framework import Cache
from cukiln_compilers.options import CompileOptions
from cukiln_core.tuning import SweepReason


class Search:
    def __init__(
        self,
        cache: Cache,
        options: CompileOptions,
        stock: Callable[..., Any],
        given: dict[str, Any],
    ) -> None:
        """`given` holds the search's arguments by name."""
        self._stock, self._given = stock, given
        self._sweep, self._batch = cache.sweep(kernel_selector()), cache.batch()
        # A candidate lasts until a garbage collection, so it must not lead to the given tensors.
        self._begin = functools.partial(KernelCompile, cache, options=options, batch=self._batch)
        self._candidates: list[Candidate] = []
        self._records = SearchRecords(self._sweep, given, self._candidates, options, cache.memo)
        self._fatal: Exception | None = None  # what a function of the program ends the search with

    def run(self) -> Any:
        sweep, records = self._sweep, self._records
        if is_wrapped := is_launch_wrapped():
            sweep.give_up(SweepReason.UNKNOWN_TUNER)
        if sweep.is_shared:
            sweep.report()
        if is_wrapped:  # a compile that was sent ahead would go round the program's code
            result = self._stock(**self._given)
            sweep.report()
            return result
        space = list(self._given["search_space"])
        with contextlib.closing(self._batch):
            self._prepare(space)
            is_whole = not self._fatal
            if record := is_whole and sweep.find(len(space), records.describe, records.can_take):
                sweep.report()
                return records.result_of(record)
            self._batch.send()
            with sweep.timing():
                result = self._search(space)
        others = sweep.record(lambda compiler: records.record_of(result, compiler))
        sweep.report()
        return records.result_of(others) if others else result

    def _prepare(self, space: list[Any]) -> None:
        given = self._given
        kernel, hints_fn = given["kernel"], given.get("hints_fn")
        for config in space:
            try:
                grid = given["grid_fn"](config)
                base = kernel if kernels.is_kernel(kernel) else kernel(config)
                hinted = base.replace_hints(**hints_fn(config) if hints_fn is not None else {})
            except Exception as error:
                self._fatal = error
                return
            self._candidates.append(candidate := Candidate(config, grid, hinted, self._begin))
            try:
                args = given["args_fn"](config)
            except Exception as error:
                # Its frames would keep alive the arrays that it had made.
                args, candidate.argument_error = None, error.with_traceback(None)
            if candidate.is_plain and not candidate.argument_error:
                candidate.begin(given["stream"], args)
            if self._sweep.is_shared:  # nothing is sent yet, since a record may answer the search
                self._records.add(candidate, args)
            else:
                self._batch.send()
            del args

    def _search(self, space: list[Any]) -> Any:
        in_order = iter(self._candidates)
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
            return self._given["args_fn"](config)

        ours = {"search_space": space, "grid_fn": next_grid, "args_fn": arguments}
        ours |= {"kernel": lambda _: current, "hints_fn": None}
        started = time.monotonic()
        result = self._stock(**self._given | ours)
        compiling = sum(candidate.compile_seconds for candidate in self._candidates)
        self._sweep.seconds = max(0, time.monotonic() - started - compiling)
        return result
