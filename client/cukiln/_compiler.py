"""What the hook and `Client` share: the long-lived parts, and each kind of compile through them."""

import weakref
from collections.abc import Callable
from typing import TypeVar

from cukiln._attempt import Attempt, Parts, Served
from cukiln._disk import Disk
from cukiln._faults import Faults
from cukiln._kernels import KernelCompile
from cukiln._local_cache import LocalCache
from cukiln._options import CompileOptions
from cukiln._remote import Remote
from cukiln._resolving import resolve
from cukiln._result import CompileResult
from cukiln._settings import Settings
from cukiln._tally import Tally
from cukiln._toolchains import Toolchains
from cukiln_core.errors import CacheError
from cukiln_core.mode import Optimized
from cukiln_core.reasons import Reason
from cukiln_core.requests import Assembly, BytecodeRequest
from cukiln_worker.compilers.cutile.calls import KernelCall
from cukiln_worker.compilers.cutile.entry_points import Compiled, Wanted

_Made = TypeVar("_Made")


class Compiler:
    def __init__(self, settings: Settings) -> None:
        self._path_map = settings.path_map
        remote, faults = Remote(settings.url, settings.token), Faults(settings.strict)
        disk = Disk(settings.cache_dir, settings.cache_bytes) if settings.cache_dir else None
        cache = LocalCache(disk, faults)
        self._parts = Parts(remote, cache, Toolchains(remote, cache), faults)
        self._tally = Tally(remote)
        # Also runs at exit, for a client that nobody closes.
        self.close = weakref.finalize(self, _close, self._tally, remote)

    def kernel(
        self, call: KernelCall, wanted: Wanted, options: CompileOptions
    ) -> tuple[Compiled, CompileResult | None]:
        """There is no result when no cubin is wanted."""
        resolved = resolve(call, options)

        def run(attempt: Attempt) -> tuple[Compiled, CompileResult | None]:
            compiled, served = KernelCompile(resolved, wanted, self._path_map, attempt).run()
            return compiled, served and self._counted(served, compiled, attempt)

        return self._attempt(run, call.timeout)

    def bytecode(self, bytecode: bytes, target: str, options: CompileOptions) -> CompileResult:
        mode, memcheck = options._mode_over(Optimized(3, False)), bool(options._memcheck)

        def run(attempt: Attempt) -> CompileResult:
            assembly = Assembly(attempt.toolchain.assembler, target, mode, memcheck)
            served = attempt.finish(BytecodeRequest(assembly, bytecode, kernel=""), real_paths={})
            return self._counted(served, None, attempt)

        return self._attempt(run, timeout=None)

    def _attempt(self, run: Callable[[Attempt], _Made], timeout: float | None) -> _Made:
        try:
            return run(Attempt(self._parts, timeout))
        except CacheError as fault:
            if fault.reason is not Reason.NO_WORKER:
                raise
        # The toolchain that we remembered may have been replaced. This time the server is asked.
        return run(Attempt(self._parts, timeout))

    def _counted(
        self, served: Served, compiled: Compiled | None, attempt: Attempt
    ) -> CompileResult:
        self._tally.count(served.outcome, attempt.reason)
        source, cubin = served.answer.source, served.answer.cubin
        return CompileResult(
            cubin=cubin.cubin,
            symbol=compiled.symbols[0] if compiled else None,
            log=cubin.log,
            key=(source or cubin).key,
            mode=cubin.assembly.mode,
            route="source" if source else "bytecode",
            outcome=served.outcome,
            reason=attempt.reason and attempt.reason.value,
            checks=compiled.findings[0].report if compiled and compiled.findings else None,
        )


def _close(tally: Tally, remote: Remote) -> None:
    tally.send()
    remote.close()
