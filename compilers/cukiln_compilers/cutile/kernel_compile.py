"""Takes a call to cuda-tile's compiler to the cache, or else to cuda-tile itself."""

import time
from collections.abc import Callable
from enum import StrEnum
from typing import TypeVar

from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted
from cukiln_compilers.cutile.adapter.patches import changes_assembly, find_patches
from cukiln_compilers.cutile.adapter.stock import (
    compile_as_stock,
    is_entry_point_replaced,
    is_verdict,
)
from cukiln_compilers.cutile.compilation import KernelCompilation, kernel_selector
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.framework import Batch, Cache, Made, Served, Work
from cukiln_compilers.options import CompileOptions, check_switches, options_from_environment
from cukiln_core import log
from cukiln_core.errors import Reason
from cukiln_core.requests import Assembly

# Nothing is served when no cubin is wanted.
KernelOutput = tuple[Compiled, Served | None]

_Made = TypeVar("_Made")


class KernelCompile:
    def __init__(
        self,
        cache: Cache,
        call: KernelCall,
        options: CompileOptions,
        wanted: Wanted = Wanted(),  # noqa: B008
        batch: Batch | None = None,
    ) -> None:
        """With a `batch`, it reads all that it needs of the program now, and may finish later."""
        self._cache, self._wanted, self._batch = cache, wanted, batch
        self._work = Work.begin(call.name, "source")
        self._call, self._assembly = resolve(call, options)
        if self._call.policy:
            versions.require_checks()
        begun = self._guarded(self._begin)
        self._begun = begun or self._by_stock(CutileReason.PATCHED_FRONTEND)

    @property
    def early_request(self) -> SourceRequest | None:
        """Gives the one that it has added to its batch, if the kernel's source can be sent."""
        return self._begun.early_request if isinstance(self._begun, KernelCompilation) else None

    def finish(self) -> KernelOutput:
        if self._batch:  # the program has done other work meanwhile
            self._work = self._work._replace(began_at=time.time())
        if isinstance(begun := self._begun, KernelCompilation):
            serve = (self._batch or self._cache).serve
            compiled, served = self._guarded(lambda: begun.result(serve))
        else:
            compiled, served = begun
        route = "source" if served and served.cached.intermediate else "bytecode"
        return compiled, served and self._cache.count(served, self._work._replace(route=route))

    def _guarded(self, ours: Callable[[], _Made | KernelOutput]) -> _Made | KernelOutput:
        stock = None if self._call.policy else self._by_stock  # it would leave out the checks
        try:
            return self._cache.guard(ours, stock, is_verdict)
        except Exception as error:
            self._cache.count_failure(self._work, self._assembly, error)
            raise

    def _begin(self) -> KernelCompilation | KernelOutput | None:
        """Gives None if the program has replaced a part that only the stock compiler calls."""
        cache, call, patches = self._cache, self._call, find_patches(self._cache.memo)
        replaced = ["compile_tile"] if is_entry_point_replaced() else []
        replaced += filter(changes_assembly, patches)
        if replaced and not call.policy and cache.own(kernel_selector()):
            log.debug("%s goes to the stock compiler: %s is patched", call.name, replaced[0])
            return None
        given = call, self._assembly, self._wanted, patches
        compilation = KernelCompilation(cache, *given, is_early=bool(self._batch))
        if not self._wanted.cubin:
            return compilation.exported_bytecode(), None
        if self._batch:
            self._batch.add(compilation)
        return compilation

    def _by_stock(self, reason: StrEnum = Reason.INTERNAL_ERROR) -> KernelOutput:
        compiled = compile_as_stock(self._call, self._assembly, self._wanted)
        if not compiled.cubin:
            return compiled, None
        return compiled, Served.by_stock(reason, self._assembly, Made({"cubin": compiled.cubin}))


def resolve(call: KernelCall, options: CompileOptions) -> tuple[KernelCall, Assembly]:
    """Settles the mode, the hints and the check policy once, before both stages."""
    options, switches = options._then(options_from_environment()), check_switches()
    if switches.checks_every_kernel:
        call = call.checked()
    if call.policy and switches.force_device_checks:
        call = call.checked(force_device_checks=True)
    if call.policy and switches.disable_hoisting:
        call = call.checked(disable_hoisting=True)
    mode, memcheck = options._mode_over(call.default_mode()), bool(options._memcheck)
    return call.with_hints(options._hints), Assembly("", call.target or "", mode, memcheck)
