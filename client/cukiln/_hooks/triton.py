"""Makes Triton lower its kernels through cuKiln, by answering for its back end's stages."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.triton_values import Imported, Lowered, sweep_ahead
from cukiln._hooks.after_import import after_import
from cukiln._hooks.shared_boundary import boundary_for, close_boundary
from cukiln._run_log import RECORDING_VARIABLE, Work
from cukiln._settings import Settings
from cukiln_compilers.triton.install import triton_at
from cukiln_core.reasons import Reason

if TYPE_CHECKING:
    from cukiln._compile.session import Session

_Stage = Callable[[Any, dict[str, Any]], Any]

_undo = contextlib.ExitStack()


def install(settings: Settings) -> None:
    """Takes effect when Triton is imported."""
    _undo.callback(close_boundary, settings)
    _undo.callback(after_import("triton", _Hook(settings).attach))


def uninstall() -> None:
    _undo.close()


class _Hook:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.triton: Imported  # once a release that we know has been imported

    def attach(self, triton: ModuleType) -> None:
        with _log.swallowing("hooking Triton"):
            if toolkit := triton_at(os.path.dirname(str(triton.__file__))):
                self.triton = Imported(toolkit, toolkit.fingerprint(), not self.settings.frontends)
            for name, backend in triton.backends.backends.items():
                obstacle = None if name == "nvidia" else Reason.OTHER_BACK_END
                self._wrap_stages(backend.compiler, obstacle if toolkit else Reason.UNKNOWN_TRITON)
            if toolkit:
                self._follow_sweeps(triton.backends.backends["nvidia"].compiler.add_stages)
                self._hash_at_first_use(triton.backends.backends["nvidia"].compiler)

    def _hash_at_first_use(self, backend_class: Any) -> None:
        """PyTorch imports Triton either way. Once it is used, Triton hashes itself meanwhile."""
        stock = backend_class.__init__

        def first_init(*given: Any, **named: Any) -> None:
            backend_class.__init__ = stock
            boundary_for(self.settings).hash_ahead(lambda: self.triton.toolkit)
            stock(*given, **named)

        backend_class.__init__ = first_init
        _undo.callback(setattr, backend_class, "__init__", stock)

    def _wrap_stages(self, backend_class: Any, obstacle: Reason | None) -> None:
        stock = backend_class.add_stages

        @functools.wraps(stock)
        def add_stages(backend: Any, stages: dict[str, _Stage], *given: Any, **named: Any) -> Any:
            returned = stock(backend, stages, *given, **named)
            stages.update(_Compile(self, stages, obstacle, (backend, *given), add_stages).ours)
            return returned

        backend_class.add_stages = add_stages
        _undo.callback(setattr, backend_class, "add_stages", stock)

    def _follow_sweeps(self, add_stages: object) -> None:
        from cukiln_compilers.triton.autotuner import (
            SweepListener,
            follow_sweeps,
            guard_stored_timings,
        )
        from cukiln_compilers.triton.preview import guard_previews

        shares = self.settings.tuning != "off"

        def begin(configs: list[Any] | None) -> SweepListener:
            from cukiln._hooks.shared_triton_sweeps import SharedTritonSweep
            from cukiln._hooks.triton_sweeps import TritonSweep

            if not shares:
                return TritonSweep(configs, None)
            boundary = boundary_for(self.settings)
            return TritonSweep(configs, SharedTritonSweep(boundary, self.triton, add_stages))

        follow_sweeps(begin, shares, _undo)
        guard_previews(_undo)
        is_bypassed = self.settings.tuning == "refresh" or RECORDING_VARIABLE in os.environ
        if shares or is_bypassed:
            guard_stored_timings(is_bypassed, _undo)


class _Compile:
    """The stages of one `triton.compile`. The first to run gets the outputs of all."""

    def __init__(
        self,
        hook: _Hook,
        stages: dict[str, _Stage],
        obstacle: Reason | None,
        given: tuple[Any, ...],
        add_stages: object,
    ) -> None:
        self._hook, self._given, self._add_stages = hook, given, add_stages
        self._boundary = boundary_for(hook.settings)
        self._stages, self._stock = stages, dict(stages)
        self.ours: dict[str, _Stage] = {name: functools.partial(self._run, name) for name in stages}
        self._work = Work.begin("", "triton")
        self._lowered = Lowered.by_triton(obstacle) if obstacle else None

    def _run(self, name: str, source: Any, metadata: dict[str, Any]) -> Any:
        if not self._lowered:
            self._lowered = self._lower(name, source)
            metadata.update(self._lowered.metadata)
        served, outputs, _, fault = self._lowered
        made = outputs.get(name) or self._stock[name](source, metadata)
        if name == [*self._stock][-1]:
            if fault:
                self._boundary.run(lambda session: session.faults.report(fault), lambda: None)
            if ahead := sweep_ahead.get():
                ahead.compile_seconds += time.time() - self._work.began_at
            self._boundary.count(served, self._work._replace(kernel=str(metadata.get("name", ""))))
        return made

    def _lower(self, first: str, module: Any) -> Lowered:
        if self._stages != self.ours:
            return Lowered.by_triton(Reason.PATCHED_TRITON)

        def through_the_cache(session: "Session") -> Lowered:
            from cukiln._compile.triton import lower_through_the_cache
            from cukiln_compilers.triton.capture import Call

            backend, options, language = self._given
            stages = [*self._stock][[*self._stock].index(first) :]
            call = Call(backend, options, language, stages, module, self._add_stages)
            return lower_through_the_cache(session, self._hook.triton, call)

        by_triton = functools.partial(Lowered.by_triton, Reason.INTERNAL_ERROR)
        return self._boundary.run(through_the_cache, by_triton)
