"""Takes a call to cuda-tile's compiler across the boundary: to the cache, or else to stock."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cukiln._compile.boundary import Boundary
from cukiln._compile.resolving import resolve
from cukiln._compile.served import Served
from cukiln._options import CompileOptions
from cukiln_compilers.cutile.adapter import releases
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted
from cukiln_compilers.cutile.adapter.stock import compile_as_stock
from cukiln_core.reasons import Reason
from cukiln_core.requests import Assembly

if TYPE_CHECKING:
    from cukiln._compile.session import Session
    from cukiln._tasks import TaskPool

# Nothing is served when no cubin is wanted.
KernelOutput = tuple[Compiled, Served | None]
Finish = Callable[[], KernelOutput]


def start_compile(
    boundary: Boundary,
    call: KernelCall,
    options: CompileOptions,
    wanted: Wanted,
    pool: "TaskPool | None" = None,
) -> Finish:
    """Reads all that it needs of the program at once, so that it can be finished later."""
    call, mode, memcheck = resolve(call, options)
    if call.policy:
        releases.require_checks()
    assembly = Assembly("", call.target or "", mode, memcheck)

    def by_stock(reason: Reason = Reason.INTERNAL_ERROR) -> KernelOutput:
        compiled = compile_as_stock(call, assembly, wanted)
        served = Served.by_stock(assembly, reason, compiled.cubin) if compiled.cubin else None
        return compiled, served

    def start(session: "Session") -> Finish | None:
        from cukiln._compile.kernels import start_kernel

        return start_kernel(session, call, mode, memcheck, wanted, pool)

    # Stock would run a checked kernel unchecked.
    started = boundary.run(start, None if call.policy else lambda: _finished(by_stock()))
    started = started or _finished(by_stock(Reason.PATCHED_FRONTEND))

    def finish() -> KernelOutput:
        compiled, served = boundary.run(lambda _: started(), None if call.policy else by_stock)
        return compiled, served and boundary.count(served)

    return finish


def _finished(output: KernelOutput) -> Finish:
    return lambda: output
