"""The one boundary between a program and cuKiln's own code. It is the Cache that frameworks get.

Whatever goes wrong inside `guard` ends in the stock compiler, one warning and a counted reason. So
all that is needed then is imported beforehand, and the rest only inside.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cukiln._faults import Faults, WaitBudget
from cukiln._settings import RUN_LOG_VARIABLE, Settings
from cukiln_compilers.files import DeferredMemo
from cukiln_compilers.framework import (
    Compilation,
    OwnCompiler,
    Query,
    Selection,
    Selector,
    Served,
    Unsaved,
    Work,
)
from cukiln_core import log
from cukiln_core.errors import CacheError, Error, Fault
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, Label
from cukiln_core.setting_formats import PathMap
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._run_log import Span
    from cukiln._session import Session
    from cukiln_compilers.framework import Batch, FrontendEntry, Pieces
    from cukiln_compilers.paths import FileNames
    from cukiln_compilers.sweeps import Sweep
    from cukiln_compilers.toolkit import Toolkit

if RUN_LOG_VARIABLE in os.environ:  # a program that gives up root may be unable to read it later
    import cukiln._run_log  # noqa: F401

_Made = TypeVar("_Made")


class Boundary:
    """Implements `Cache`, whose contract is in cukiln_compilers/framework.py."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_strict, self.tuning = settings.strict, settings.tuning
        self.shares_graphs, self.wait_seconds = settings.shares_graphs, settings.wait_seconds
        self.has_summary = RUN_LOG_VARIABLE in os.environ
        self.is_exporting = bool(settings.recording_dir)
        self.remaps_paths = settings.path_map.enabled
        self._faults = Faults(settings.strict, settings.warns)
        self._is_in_use = False
        self._opened: list[Session] = []  # the first counts, if threads open several at once
        self._closing = contextlib.ExitStack()

    def guard(
        self,
        ours: Callable[[], _Made],
        stock: Callable[[], _Made] | None,
        is_verdict: Callable[[Exception], bool] | None = None,
    ) -> _Made:
        try:
            self._is_in_use = True
            return ours()
        except Exception as error:
            log.pass_on_interrupt(error)
            if (
                not stock
                or isinstance(error, Error | Failure)
                or (is_verdict and is_verdict(error))
            ):
                raise
            log.swallow(error, "a compile through the cache")
            fault = Fault.of(error)
        try:
            # If the kernel is at fault after all, this raises what the framework raises.
            made = stock()
        except FileNotFoundError as missing:
            log.pass_on_interrupt(missing)
            raise fault._replace(detail=f"{fault.detail}; and {missing}").as_error() from missing
        self._faults.report(fault, "using the stock compiler")
        return made

    def serve(self, compilation: Compilation) -> Served:
        from cukiln._serve import serve

        return serve(self.session, compilation)

    def find(self, query: Query) -> Served | None:
        from cukiln._serve import find

        return find(self.session, query)

    def frontend_entry(self, query: Query) -> "FrontendEntry":
        from cukiln._frontend_entries import FrontendEntry

        return FrontendEntry(self.session, query)

    @property
    def pieces(self) -> "Pieces":
        from cukiln._pieces import Pieces

        return Pieces(self.session)

    def batch(self) -> "Batch":
        from cukiln._batch import Batch

        return Batch(self.session)

    def sweep(self, selector: Selector) -> "Sweep":
        from cukiln._tuning.sweep import Sweep

        return Sweep(self, self.session, selector)

    def count(self, served: Served, work: Work) -> Served:
        served = served.because(self._faults.take_uncounted())
        with log.swallowing("counting a compile"):
            if self.has_summary:
                from cukiln._run_log import append_compile

                append_compile(served, work)
            if self._is_in_use:  # a framework that we only watch must cost no wait for a server
                self.session.has_just_missed = served.outcome in ("compiled", "fallback")
                self.session.usage.count(served, work)
                if served.is_uncounted:
                    self.session.usage.count_use("prefetched", served.cached.key)
                if served.second_key:
                    self.session.usage.count_second_key(served.outcome, served.second_key)
        return served

    def count_use(self, served: Served) -> None:
        self.session.usage.count_also_used(served.cached.key)

    def count_unsaved(self, cause: Unsaved, seconds: float) -> None:
        from cukiln._run_log import append_unsaved

        append_unsaved(cause, seconds)

    def count_failure(self, work: Work, assembly: Assembly | None, error: Exception) -> None:
        log.pass_on_interrupt(error)
        with log.swallowing("counting a failure"):
            from cukiln._run_log import append_failure

            failure = Failure.of(error)
            reason = error.reason if isinstance(error, CacheError) else None
            append_failure(work, assembly, failure.headline, reason)
            if self._is_in_use or self.has_summary:  # the run's page shows the log
                self.session.usage.count_failure(work, assembly, failure.log, reason)

    def waiting(self, kernel: str, route: str) -> "Span":
        from cukiln._run_log import Span

        return Span(kernel, route)

    def report(self, fault: Fault) -> None:
        self._faults.report(fault)

    def hash_ahead(self, find: "Callable[[], Toolkit | None]") -> None:
        with log.swallowing("beginning to hash a compiler"):
            # Without a local cache, no later process could gain from it.
            if self.settings.cache_dir and self.settings.cache_bytes and (toolkit := find()):
                self.session.toolchains.hash_ahead(toolkit)

    def expect(self, first: Label) -> None:
        with log.swallowing("beginning to prefetch"):
            session = self.session
            session.working_set.recognize(first)
            if session.toolchains.hashings and self.settings.url and not session.cache.has_bundles:
                session.prefetch.start()

    def own(self, selector: Selector) -> OwnCompiler | None:
        return self.session.toolchains.own(selector)

    def select(self, selector: Selector) -> Selection:
        return self.session.toolchains.select(selector)

    def offered(self, selector: Selector) -> Toolchain | Fault:
        return self.session.toolchains.offered(selector)

    def substitute(self, selector: Selector) -> Toolchain | None:
        return self.session.toolchains.substitute(selector)

    def toolkit_includes(self, selection: Selection) -> Json:
        from cukiln._toolkit_includes import toolkit_includes

        return toolkit_includes(self.session, selection)

    def file_names(self) -> "FileNames":
        from cukiln_compilers.paths import FileNames, is_under_a_debugger

        path_map = self.settings.path_map
        if (
            path_map == PathMap(True)
            and not self.session.cache.has_bundles
            and is_under_a_debugger()
        ):
            path_map = PathMap(False)
        return FileNames(path_map)

    @property
    def is_offline(self) -> bool:
        return self.session.cache.has_bundles_in_place or not self.settings.url

    @functools.cached_property
    def memo(self) -> DeferredMemo:
        from cukiln._local_cache import LocalCache

        # Hooks use it before any compile, which is the one to report a cache that does not work.
        memo = DeferredMemo(LocalCache(self.settings, Faults(False, warns=False), WaitBudget(0)))
        self._closing.callback(weakref.finalize(self, memo.flush))
        return memo

    @property
    def session(self) -> "Session":
        if not self._opened:
            from cukiln._session import Session

            self._opened.append(session := Session(self.settings, self._faults))
            # It also runs at exit, for a client that nobody closes.
            self._closing.callback(weakref.finalize(self, session.close))
        return self._opened[0]

    def close(self) -> None:
        self._closing.close()
