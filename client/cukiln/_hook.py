"""Makes cuda-tile itself compile through cuKiln.

Under `cukiln run`, `install` is called while cuda-tile is being imported, perhaps by one of our
own modules. So it imports little, and the rest waits for the first compile.
"""

import contextlib
import threading
from typing import TYPE_CHECKING

from cukiln._after_import import after_import
from cukiln._faults import Faults
from cukiln._options import CompileOptions, checked_options
from cukiln._settings import Settings, read_settings
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason

if TYPE_CHECKING:
    from cukiln._compiler import Compiler
    from cukiln_worker.compilers.cutile.calls import KernelCall
    from cukiln_worker.compilers.cutile.entry_points import Compiled, Wanted

_installed = contextlib.ExitStack()


def install(url: str | None = None, options: CompileOptions | None = None) -> None:
    """From now on `ct.launch`, tuning and `export_kernel` compile through cuKiln.

    A second call replaces the first. Kernels that are already loaded stay as they are.
    """
    from cukiln_worker.compilers.cutile.versions import why_unsupported

    hook = _Hook(read_settings(url), checked_options(options))
    if problem := why_unsupported():
        Faults(hook.settings.strict).report(CacheError(Reason.UNKNOWN_FRONTEND, problem))
        return
    # Only now: on another cuda-tile these imports may themselves fail.
    from cukiln_worker.compilers.cutile.calls import COMPILE_MODULE
    from cukiln_worker.compilers.cutile.entry_points import serve_exports, serve_launches

    uninstall()
    undo = _installed.callback
    undo(serve_launches(hook))
    undo(after_import(COMPILE_MODULE, lambda module: undo(serve_exports(module, hook))))


def uninstall() -> None:
    """Gives cuda-tile its own compiler back."""
    _installed.close()


class _Hook:
    def __init__(self, settings: Settings, options: CompileOptions) -> None:
        self.settings = settings
        self._options = options
        self._starting = threading.Lock()
        self._compiler: Compiler | None = None

    def __call__(self, call: "KernelCall", wanted: "Wanted") -> "Compiled":
        return (self._compiler or self._start()).kernel(call, wanted, self._options)[0]

    def _start(self) -> "Compiler":
        from cukiln._compiler import Compiler

        with self._starting:
            if self._compiler is None:
                self._compiler = Compiler(self.settings)
                _installed.callback(self._compiler.close)
            return self._compiler
