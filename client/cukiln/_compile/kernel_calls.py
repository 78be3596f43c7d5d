"""Takes a call to cuda-tile's compiler across the boundary: to the cache, or else to stock."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cukiln._compile.boundary import Boundary
from cukiln._compile.served import Served
from cukiln._jit_variables import check_switches, options_from_environment
from cukiln._options import CompileOptions
from cukiln._run_log import Work
from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted
from cukiln_compilers.cutile.adapter.stock import compile_as_stock
from cukiln_core.mode import CodegenMode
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
    work = Work.begin(call.name, "")
    call, mode, memcheck = resolve(call, options)
    if call.policy:
        versions.require_checks()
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
        route = "source" if served and served.cached.source else "bytecode"
        return compiled, served and boundary.count(served, work._replace(route=route))

    return finish


def resolve(call: KernelCall, options: CompileOptions) -> tuple[KernelCall, CodegenMode, bool]:
    """Settles hints and the check policy once, before both stages.

    Gives the call, its mode, and whether memcheck is on.
    """
    options, switches = options._then(options_from_environment()), check_switches()
    if switches.checks_every_kernel:
        call = call.checked()
    if call.policy and switches.force_device_checks:
        call = call.checked(force_device_checks=True)
    if call.policy and switches.disable_hoisting:
        call = call.checked(disable_hoisting=True)
    mode = options._mode_over(call.default_mode())
    return call.with_hints(options._hints), mode, bool(options._memcheck)


def _finished(output: KernelOutput) -> Finish:
    return lambda: output
