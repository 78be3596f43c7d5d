"""Makes cuda-tile itself compile through cuKiln.

Under `cukiln run`, `install` is called while cuda-tile is being imported, perhaps by one of our
own modules. So it imports little, and the rest waits for the first compile.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.boundary import Boundary
from cukiln._faults import Faults
from cukiln._hooks.after_import import after_import
from cukiln._hooks.shared_boundary import boundary_for, close_boundary
from cukiln._jit_variables import wants_every_kernel_checked
from cukiln._lookups import Fault
from cukiln._options import CompileOptions
from cukiln._run_log import SweepCount
from cukiln._settings import Settings, read_settings

if TYPE_CHECKING:
    from cukiln._compile.kernel_calls import Finish
    from cukiln._hooks.assembler_calls import AssemblerCalls
    from cukiln._tasks import TaskPool
    from cukiln_compilers.cutile.adapter.calls import KernelCall
    from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted
    from cukiln_compilers.files import Memo


def install(settings: Settings, options: CompileOptions) -> None:
    """From now on `ct.launch`, tuning and `export_kernel` compile through cuKiln."""
    # Standing aside would run the kernels unchecked.
    faults = Faults(settings.strict or wants_every_kernel_checked())
    try:
        from cukiln._compile.hashing import quiet_cache
        from cukiln_compilers.cutile.adapter.versions import require_supported, why_unsupported
        from cukiln_compilers.tileiras.install import find_toolkit

        if wants_every_kernel_checked():
            require_supported()
        uninstall()
        if why_unsupported():
            from cukiln._hooks.assembler_calls import AssemblerCalls

            _hook.assembler_calls = AssemblerCalls(settings)
        else:
            destination = _Destination(settings, options)
            destination.boundary.hash_ahead(find_toolkit)
            _hook.attach(quiet_cache(settings))
            _hook.installed = destination
    except Exception as error:
        _log.swallow(error, "hooking cuda-tile")
        if isinstance(error, ModuleNotFoundError) and error.name in ("cuda", "cuda.tile"):
            raise
        faults.report(Fault.of(error))


def uninstall() -> None:
    """Gives cuda-tile its own compiler back, except for checked kernels."""
    destination, _hook.installed = _hook.installed, None
    assembler_calls, _hook.assembler_calls = _hook.assembler_calls, None
    if attached := destination or assembler_calls:
        attached.close()
    if not _hook.for_checked_kernels:
        _hook.detach()


def guard_checked_kernels() -> None:
    """From now on, for good, no checked kernel can reach cuda-tile's own compiler."""
    if not _hook.for_checked_kernels:
        # With no `install`, nobody has asked for a server.
        _hook.for_checked_kernels = _Destination(
            read_settings()._replace(url=None, is_installed=False), CompileOptions()
        )
    _hook.attach()


def compile_checked(call: "KernelCall") -> "Compiled":
    from cukiln_compilers.cutile.adapter.entry_points import Wanted

    compiled = _hook.compile(call, Wanted())
    assert compiled
    return compiled


class _Destination:
    """Where hooked compiles go."""

    def __init__(self, settings: Settings, options: CompileOptions) -> None:
        self.boundary = boundary_for(settings) if settings.is_installed else Boundary(settings)
        self.options = options
        self.shares_tuning = settings.tuning != "off"
        self.close = functools.partial(close_boundary, settings)

    def start(self, call: "KernelCall", wanted: "Wanted", pool: "TaskPool | None") -> "Finish":
        from cukiln._compile.kernel_calls import start_compile

        return start_compile(self.boundary, call, self.options, wanted, pool)


class _Hook:
    def __init__(self) -> None:
        self.installed: _Destination | None = None
        self.assembler_calls: AssemblerCalls | None = None  # in its place, on another release
        self.for_checked_kernels: _Destination | None = None
        self._undo: contextlib.ExitStack | None = None

    def compile(self, call: "KernelCall", wanted: "Wanted") -> "Compiled | None":
        destination = self.installed or (self.for_checked_kernels if call.policy else None)
        return destination.start(call, wanted, None)()[0] if destination else None

    def search(self, stock_search: Callable[..., Any], given: dict[str, Any]) -> Any:
        from cukiln._hooks.sweeps import Sweep
        from cukiln._tasks import TaskPool
        from cukiln_compilers.cutile.adapter.entry_points import is_launch_wrapped

        if not (installed := self.installed) or not len(given["search_space"]):
            return stock_search(**given)
        count = SweepCount()
        if is_launch_wrapped():  # a compile that was sent ahead would go round the program's code
            if installed.shares_tuning:
                from cukiln_core.tuning import SweepReason

                count.report("not_recorded", SweepReason.UNKNOWN_TUNER)
            return stock_search(**given)
        sweep = Sweep(stock_search, given, installed.start)
        if installed.shares_tuning:
            from cukiln._hooks.shared_sweeps import SharedSweep

            return SharedSweep(sweep, installed.boundary, installed.options).run(count)
        with TaskPool() as pool:
            sweep.prepare(pool)
            result = sweep.run()
        count.seconds = sweep.timing_seconds
        count.report("off")
        return result

    def attach(self, memo: "Memo | None" = None) -> None:
        # Only now: on a cuda-tile that we do not know, these imports may themselves fail.
        from cukiln_compilers.cutile.adapter.entry_points import (
            serve_exports,
            serve_launches,
            serve_sweeps,
        )
        from cukiln_compilers.cutile.adapter.patches import start_watching
        from cukiln_compilers.cutile.adapter.versions import COMPILE_MODULE

        # Needed for falling back, and a program that gives up root may be unable to read them.
        for name in ("cukiln._compile.kernel_calls", "cukiln._hooks.sweeps"):
            importlib.import_module(name)
        if not self._undo:
            self._undo = contextlib.ExitStack()
            undo = self._undo.callback
            start_watching(memo)
            undo(serve_launches(self.compile))
            undo(serve_sweeps(self.search))
            undo(after_import(COMPILE_MODULE, lambda m: undo(serve_exports(m, self.compile))))

    def detach(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo.close()


_hook = _Hook()
