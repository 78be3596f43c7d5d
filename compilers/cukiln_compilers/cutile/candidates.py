"""One config of an `exhaustive_search`, whose compile begins before its turn."""

import time
from collections.abc import Callable
from typing import Any

from cukiln_compilers.cutile.adapter import kernels
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled
from cukiln_compilers.cutile.kernel_compile import KernelCompile
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_core import log


class Candidate:
    def __init__(
        self, config: Any, grid: Any, kernel: Any, begin: Callable[[KernelCall], KernelCompile]
    ) -> None:
        self.config, self.grid = config, grid
        # A subclass may compile in its own way, so it is left to do so in its turn.
        self.is_plain = kernels.is_plain_kernel(kernel)
        self.kernel = kernels.compiled_by(kernel, self._compile) if self.is_plain else kernel
        self.call: KernelCall | None = None  # None if the arguments cannot be made or launched
        self.argument_error: Exception | None = None
        self.compile_error: Exception | None = None
        self.compile_seconds = 0.0
        self._begin = begin
        self._begun: KernelCompile | None = None

    @property
    def request(self) -> SourceRequest | None:
        return self._begun.early_request if self._begun else None

    def begin(self, stream: Any, args: Any) -> None:
        with log.swallowing("binding a config's arguments"):  # its launch will fail in this way
            self.call = kernels.call_for_launch(stream, self.kernel, args)
        del args  # or the traceback of an error that is kept would keep them too
        try:
            self._begun = self._begin(self.call) if self.call else None
        except Exception as error:
            log.swallow(error, "the frontend of a config")
            self.compile_error = error

    def replace_hints(self) -> Any:
        """The search asks this of what a factory gives. The kernel has its hints already."""
        return self.kernel

    def _compile(self, call: KernelCall) -> Compiled:
        asked_at, begun = time.monotonic(), None
        if call == self.call:
            if self.compile_error:
                raise self.compile_error
            begun, self._begun = self._begun, None
        try:
            return (begun or self._begin(call)).finish()[0]
        finally:
            self.compile_seconds += time.monotonic() - asked_at
