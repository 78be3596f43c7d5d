"""Makes cuda-tile itself compile through cuKiln.

`attach` is called while cuda-tile is being imported, perhaps by one of our own modules, and the
release may be one that the adapter does not know. So the adapter is imported only inside it.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from cukiln_compilers import after_import
from cukiln_compilers.framework import Cache
from cukiln_compilers.options import CompileOptions, wants_every_kernel_checked
from cukiln_compilers.tileiras.install import find_toolkit
from cukiln_core import log
from cukiln_core.errors import Fault

if TYPE_CHECKING:
    from cukiln_compilers.cutile.adapter.calls import KernelCall
    from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted


def attach(cache: Cache, options: CompileOptions, undo: contextlib.ExitStack) -> None:
    """From now on `ct.launch`, tuning and `export_kernel` compile through the cache."""
    try:
        from cukiln_compilers.cutile.adapter.versions import require_supported, why_unsupported

        if wants_every_kernel_checked():
            require_supported()
        cache.hash_ahead(find_toolkit)
        if why_unsupported():
            from cukiln_compilers.cutile.assembler_calls import AssemblerCalls

            AssemblerCalls(cache).attach(undo)
        else:
            undo.callback(_hook.uninstall)
            _hook.attach(cache)
            _hook.installed = _Destination(cache, options)
    except Exception as error:
        log.swallow(error, "hooking cuda-tile")
        if wants_every_kernel_checked():  # standing aside would run the kernels unchecked
            raise Fault.of(error).as_error() from error
        cache.report(Fault.of(error))


def guard_checked_kernels(local_cache: Callable[[], Cache]) -> None:
    """From now on, for good, no checked kernel can reach cuda-tile's own compiler."""
    if not _hook.for_checked_kernels:
        _hook.for_checked_kernels = _Destination(local_cache(), CompileOptions())
    _hook.attach(_hook.for_checked_kernels.cache)


def compile_checked(call: "KernelCall") -> "Compiled":
    from cukiln_compilers.cutile.adapter.entry_points import Wanted

    compiled = _hook.compile(call, Wanted())
    assert compiled
    return compiled


class _Destination(NamedTuple):
    cache: Cache
    options: CompileOptions


class _Hook:
    def __init__(self) -> None:
        self.installed: _Destination | None = None
        self.for_checked_kernels: _Destination | None = None
        self._undo: contextlib.ExitStack | None = None

    def compile(self, call: "KernelCall", wanted: "Wanted") -> "Compiled | None":
        from cukiln_compilers.cutile.kernel_compile import KernelCompile

        if not (to := self.installed or (self.for_checked_kernels if call.policy else None)):
            return None
        return KernelCompile(to.cache, call, to.options, wanted).finish()[0]

    def search(self, stock_search: Callable[..., Any], given: dict[str, Any]) -> Any:
        if not (to := self.installed) or not len(given["search_space"]):
            return stock_search(**given)

        def begin() -> Any:
            from cukiln_compilers.cutile.search import Search

            return Search(to.cache, to.options, stock_search, given)

        search = to.cache.guard(begin, lambda: None)
        return search.run() if search else stock_search(**given)

    def attach(self, cache: Cache) -> None:
        from cukiln_compilers.cutile.adapter import entry_points, patches
        from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE

        # A program that gives up root may be unable to read it later, even to fall back.
        importlib.import_module("cukiln_compilers.cutile.kernel_compile")
        if self._undo:
            return
        self._undo = contextlib.ExitStack()
        undo = self._undo.callback

        def serve_exports() -> None:
            undo(entry_points.serve_exports(sys.modules[COMPILE_MODULE], self.compile))

        patches.start_watching(cache.memo)
        undo(entry_points.serve_launches(self.compile))
        undo(entry_points.serve_sweeps(self.search))
        undo(after_import(COMPILE_MODULE, serve_exports))

    def uninstall(self) -> None:
        self.installed = None
        if self._undo and not self.for_checked_kernels:
            undo, self._undo = self._undo, None
            undo.close()


_hook = _Hook()
