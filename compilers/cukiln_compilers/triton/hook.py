"""Makes Triton compile through cuKiln, by answering for its cache and for its back end's stages.

PyTorch imports Triton whether or not it compiles, so we import most of our code only then.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import triton
from triton.compiler import compiler as compiling

from cukiln_compilers.framework import Cache, Served, Work
from cukiln_compilers.options import CompileOptions
from cukiln_compilers.replacing import replace, wrap
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.install import Imported, triton_at
from cukiln_core import log

if TYPE_CHECKING:
    from cukiln_compilers.triton.autotuner import SweepListener
    from cukiln_compilers.triton.call import CompileCall

# `triton.compile` asks for its key, its cache manager and its stages in turn. None of the program's
# code runs in between, so this ties the three together.
_latest_call: "ContextVar[CompileCall | None]" = ContextVar("latest compile", default=None)
# The frontend runs after those three, and may compile another kernel, so this is a second one.
_latest_miss: "ContextVar[CompileCall | None]" = ContextVar("latest miss", default=None)
# This holds the parts of a `Hooked`, for as long as NVIDIA's back end is hooked.
attached: list[tuple[Cache, Imported, object]] = []


def attach(cache: Cache, _: CompileOptions, undo: contextlib.ExitStack) -> None:
    with log.swallowing("hooking Triton"):
        toolkit = triton_at(os.path.dirname(str(triton.__file__)))
        for name, backend in triton.backends.backends.items():
            if not toolkit:
                _only_count(cache, TritonReason.UNKNOWN_TRITON, backend.compiler, undo)
            elif name != "nvidia":
                _only_count(cache, TritonReason.OTHER_BACK_END, backend.compiler, undo)
            else:
                imported = Imported(toolkit, toolkit.fingerprint())
                add_stages = _answer_stages(cache, backend.compiler, undo)
                attached.append((cache, imported, add_stages))
                undo.callback(attached.clear)
                _replace_cache(cache, imported, backend.compiler, undo)
                _follow_sweeps(cache, imported, add_stages, undo)
                for kind in (triton.JITFunction, backend.compiler):
                    _hash_at_first_use(cache, imported, kind, undo)


def _only_count(
    cache: Cache, reason: StrEnum, backend_class: Any, undo: contextlib.ExitStack
) -> None:
    stock = backend_class.add_stages

    @functools.wraps(stock)
    def add_stages(backend: Any, stages: dict[str, Any], *given: Any, **named: Any) -> Any:
        returned = stock(backend, stages, *given, **named)
        _count_at_the_end(cache, reason, stages)
        return returned

    replace(backend_class, "add_stages", add_stages, undo)


def _count_at_the_end(cache: Cache, reason: StrEnum, stages: dict[str, Any]) -> None:
    work, (name, stock) = Work.begin("", "triton"), [*stages.items()][-1]

    def run_and_count(given: Any, metadata: dict[str, Any]) -> Any:
        made = stock(given, metadata)
        cache.count(Served.by_stock(reason), work._replace(kernel=str(metadata.get("name", ""))))
        return made

    stages[name] = run_and_count


def _answer_stages(cache: Cache, backend_class: Any, undo: contextlib.ExitStack) -> object:
    stock = backend_class.add_stages

    @functools.wraps(stock)
    def add_stages(backend: Any, stages: dict[str, Any], options: Any, language: Any) -> Any:
        call = _latest_call.get()
        _latest_call.set(None)
        _latest_miss.set(call)
        returned = stock(backend, stages, options, language)
        if call and call.options is options:
            call.answer(stages, language)
        else:  # the program has its own `compile`, or our code could not be loaded
            _count_at_the_end(cache, TritonReason.PATCHED_TRITON, stages)
        return returned

    replace(backend_class, "add_stages", add_stages, undo)
    return add_stages


def _replace_cache(
    cache: Cache, imported: Imported, backend_class: Any, undo: contextlib.ExitStack
) -> None:
    stock_key, stock_manager = compiling.get_cache_key, compiling.get_cache_manager
    add_stages = backend_class.add_stages

    def begin(*given: Any) -> "CompileCall":
        from cukiln_compilers.triton.call import CompileCall
        from cukiln_compilers.triton.capture import Hooked

        return CompileCall(Hooked(cache, imported, add_stages), *given)

    @functools.wraps(stock_key)
    def get_cache_key(source: Any, backend: Any, options: Any, env_vars: Any) -> Any:
        call = None
        if isinstance(backend, backend_class):
            work = Work.begin(str(getattr(source, "name", "")), "triton")
            source.hash()  # outside the guard, since its errors are the kernel's
            call = cache.guard(
                lambda: begin(work, source, backend, options, env_vars), lambda: None
            )
        stock = functools.partial(stock_key, source, backend, options, env_vars)
        key = call.look_up(stock) if call else stock()
        _latest_call.set(call)
        return key

    @functools.wraps(stock_manager)
    def get_cache_manager(key: str) -> Any:
        call = _latest_call.get()
        if call and call.is_found:  # so no stages will follow
            _latest_call.set(None)
        return call.files(key) if call else stock_manager(key)

    def filter_traceback(stock: Callable[[BaseException], None], error: BaseException) -> None:
        """Counts a failure of the frontend.

        Triton calls it when its frontend has failed, and then for each error in the chain.
        """
        if (call := _latest_miss.get()) and isinstance(error, Exception):
            _latest_miss.set(None)
            call.count_failure(error)
        stock(error)

    wrap(compiling, "filter_traceback", filter_traceback, undo)
    replace(compiling, "get_cache_key", get_cache_key, undo)
    replace(compiling, "get_cache_manager", get_cache_manager, undo)


def _follow_sweeps(
    cache: Cache, imported: Imported, add_stages: object, undo: contextlib.ExitStack
) -> None:
    from cukiln_compilers.triton.autotuner import follow_sweeps, guard_stored_timings
    from cukiln_compilers.triton.preview import guard_previews

    def begin(configs: list[Any] | None) -> "SweepListener":
        from cukiln_compilers.triton.capture import Hooked
        from cukiln_compilers.triton.sweep import TritonSweep

        return TritonSweep(Hooked(cache, imported, add_stages), configs)

    def begin_guarded(configs: list[Any] | None) -> "SweepListener | None":
        return cache.guard(lambda: begin(configs), lambda: None)

    shares, is_bypassed = cache.tuning != "off", cache.tuning == "refresh" or cache.is_exporting
    follow_sweeps(begin_guarded, shares, undo)
    guard_previews(undo)
    if shares or is_bypassed:
        guard_stored_timings(is_bypassed, undo)


def _hash_at_first_use(
    cache: Cache, imported: Imported, kind: Any, undo: contextlib.ExitStack
) -> None:
    """Begins when the program first makes one, since most imports of Triton lead to no compile."""
    stock = kind.__init__

    def first_init(*given: Any, **named: Any) -> None:
        kind.__init__ = stock
        cache.hash_ahead(lambda: imported.toolkit)
        stock(*given, **named)

    replace(kind, "__init__", first_init, undo)
