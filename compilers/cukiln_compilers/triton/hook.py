"""Makes Triton lower its kernels through cuKiln, by answering for its back end's stages.

PyTorch imports Triton whether or not it compiles, so we import most of our code only then.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import triton

from cukiln_compilers.framework import Cache, Served, Work
from cukiln_compilers.options import CompileOptions
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.install import Imported, triton_at
from cukiln_core import log
from cukiln_core.errors import Reason

if TYPE_CHECKING:
    from cukiln_compilers.triton.autotuner import SweepListener
    from cukiln_compilers.triton.compilation import Lowered

_Stage = Callable[[Any, dict[str, Any]], Any]


def attach(cache: Cache, _: CompileOptions, undo: contextlib.ExitStack) -> None:
    with log.swallowing("hooking Triton"):
        toolkit = triton_at(os.path.dirname(str(triton.__file__)))
        imported = Imported(toolkit, toolkit.fingerprint()) if toolkit else None
        for name, backend in triton.backends.backends.items():
            which = imported if name == "nvidia" or not imported else TritonReason.OTHER_BACK_END
            _wrap_stages(cache, which or TritonReason.UNKNOWN_TRITON, backend.compiler, undo)
        if imported:
            backend_class = triton.backends.backends["nvidia"].compiler
            _follow_sweeps(cache, imported, backend_class.add_stages, undo)
            _hash_at_first_use(cache, imported, backend_class, undo)


def _wrap_stages(
    cache: Cache, imported: Imported | StrEnum, backend_class: Any, undo: contextlib.ExitStack
) -> None:
    """With a reason in place of `imported`, the back end's compiles are only counted."""
    stock = backend_class.add_stages

    @functools.wraps(stock)
    def add_stages(backend: Any, stages: dict[str, _Stage], *given: Any, **named: Any) -> Any:
        returned = stock(backend, stages, *given, **named)
        stages.update(_Compile(cache, imported, stages, (backend, *given), add_stages).ours)
        return returned

    backend_class.add_stages = add_stages
    undo.callback(setattr, backend_class, "add_stages", stock)


def _follow_sweeps(
    cache: Cache, imported: Imported, add_stages: object, undo: contextlib.ExitStack
) -> None:
    from cukiln_compilers.triton.autotuner import follow_sweeps, guard_stored_timings
    from cukiln_compilers.triton.preview import guard_previews

    def begin(configs: list[Any] | None) -> "SweepListener":
        from cukiln_compilers.triton.sweep import TritonSweep

        return TritonSweep(cache, imported, add_stages, configs)

    def begin_guarded(configs: list[Any] | None) -> "SweepListener | None":
        return cache.guard(lambda: begin(configs), lambda: None)

    shares, is_bypassed = cache.tuning != "off", cache.tuning == "refresh" or cache.is_exporting
    follow_sweeps(begin_guarded, shares, undo)
    guard_previews(undo)
    if shares or is_bypassed:
        guard_stored_timings(is_bypassed, undo)


def _hash_at_first_use(
    cache: Cache, imported: Imported, backend_class: Any, undo: contextlib.ExitStack
) -> None:
    """Once Triton is used, it spends a while on hashing itself, and so can we."""
    stock = backend_class.__init__

    def first_init(*given: Any, **named: Any) -> None:
        backend_class.__init__ = stock
        cache.hash_ahead(lambda: imported.toolkit)
        stock(*given, **named)

    backend_class.__init__ = first_init
    undo.callback(setattr, backend_class, "__init__", stock)


class _Compile:
    """The stages of one `triton.compile`. The first to run gets the outputs of all."""

    def __init__(
        self,
        cache: Cache,
        imported: Imported | StrEnum,
        stages: dict[str, _Stage],
        given: tuple[Any, ...],
        add_stages: object,
    ) -> None:
        self._cache, self._imported = cache, imported
        self._given, self._add_stages = given, add_stages
        self._stages, self._stock = stages, dict(stages)
        self.ours: dict[str, _Stage] = {name: functools.partial(self._run, name) for name in stages}
        self._work = Work.begin("", "triton")
        self._lowered: Lowered | StrEnum | None = None  # or why Triton's own stages run

    def _run(self, name: str, source: Any, metadata: dict[str, Any]) -> Any:
        if not self._lowered:
            self._lowered = self._lower(name, source)
            metadata.update({} if isinstance(self._lowered, StrEnum) else self._lowered.metadata)
        lowered = self._lowered
        made = None if isinstance(lowered, StrEnum) else lowered.outputs.get(name)
        made = made or self._stock[name](source, metadata)
        if name == [*self._stock][-1]:
            self._count(lowered, self._work._replace(kernel=str(metadata.get("name", ""))))
        return made

    def _lower(self, first: str, module: Any) -> "Lowered | StrEnum":
        if isinstance(imported := self._imported, StrEnum):
            return imported
        if self._stages != self.ours:
            return TritonReason.PATCHED_TRITON

        def through_the_cache() -> "Lowered | StrEnum":
            from cukiln_compilers.triton.capture import Call
            from cukiln_compilers.triton.compilation import lower_through

            backend, options, language = self._given
            stages = [*self._stock][[*self._stock].index(first) :]
            call = Call(backend, options, language, stages, module, self._add_stages)
            return lower_through(self._cache, imported, call)

        return self._cache.guard(through_the_cache, lambda: Reason.INTERNAL_ERROR)

    def _count(self, lowered: "Lowered | StrEnum", work: Work) -> None:
        if isinstance(lowered, StrEnum):
            self._cache.count(Served.by_stock(lowered), work)
            return
        if lowered.fault:
            self._cache.report(lowered.fault)
        if lowered.sweep:
            lowered.sweep.compile_seconds += time.time() - work.began_at
        self._cache.count(lowered.served, work)
