"""What the hook and `Client` share: the long-lived parts, and each kind of compile through them."""

import weakref

from cukiln._attempt import Attempt, Parts, Served
from cukiln._disk import Disk
from cukiln._faults import Faults
from cukiln._kernels import compile_kernel
from cukiln._local_cache import LocalCache
from cukiln._options import CompileOptions
from cukiln._remote import Remote
from cukiln._resolving import resolve
from cukiln._result import CompileResult
from cukiln._settings import Settings
from cukiln._tally import Tally
from cukiln._toolchains import Toolchains
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly, BytecodeRequest
from cukiln_worker.compilers.cutile.calls import KernelCall
from cukiln_worker.compilers.cutile.entry_points import Compiled, Wanted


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
        call, mode, memcheck = resolve(call, options)
        attempt = Attempt(self._parts, call.timeout)
        compiled, served = compile_kernel(call, wanted, mode, memcheck, self._path_map, attempt)
        return compiled, served and self._counted(served, compiled, attempt)

    def bytecode(self, bytecode: bytes, target: str, options: CompileOptions) -> CompileResult:
        mode, attempt = options._mode_over(Optimized(3, False)), Attempt(self._parts, timeout=None)
        assembly = Assembly(attempt.toolchain.assembler, target, mode, bool(options._memcheck))
        served = attempt.finish(BytecodeRequest(assembly, bytecode, kernel=""), real_paths={})
        return self._counted(served, None, attempt)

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
