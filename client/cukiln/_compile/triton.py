"""One Triton compile, from its IR to a cubin."""

import json
import os
import sys
import threading

from cukiln import _log
from cukiln._compile.selection import Selection, Selector
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._compile.triton_values import Imported, Lowered
from cukiln._lookups import Fault
from cukiln_compilers.compiler import with_assembly
from cukiln_compilers.processes import Assembled, Cancelled, IsCancelled
from cukiln_compilers.triton.capture import (
    Call,
    Unshareable,
    capture,
    keyed_variables,
    require_true_places,
)
from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.lowering import lower
from cukiln_compilers.triton.request import TritonRequest
from cukiln_compilers.triton.variables import MODE_VARIABLES
from cukiln_core.errors import CacheError
from cukiln_core.interrupts import pass_on_interrupt
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure


def selector_for(triton: Imported) -> Selector:
    return Selector(
        TRITON,
        toolkit=triton.toolkit,
        is_optional=triton.is_optional,
        mode_variables=MODE_VARIABLES,
    )


def lower_through_the_cache(session: Session, triton: Imported, call: Call) -> Lowered:
    try:
        unaddressed = capture(call, session.file_names())
        _, target, mode, *_ = unaddressed.assembly
        session.working_set.recognize(unaddressed.kernel, target, mode)
        if isinstance(served := _serve(session, triton, unaddressed), Lowered):
            return served
        extras = json.loads((entry := served.cached.cubin).extras)
        require_true_places(unaddressed, extras["stages"].get("ptx", ""))
    except Unshareable as obstacle:
        _log.debug("leaving a kernel to Triton: %s", obstacle)
        return Lowered.by_triton(obstacle.reason)
    except Failure as failure:  # from the text, so the real paths may be missing from its message
        return Lowered.by_triton(
            Reason.INTERNAL_ERROR, Fault(Reason.INTERNAL_ERROR, failure.first_line)
        )
    outputs = {name: extras["stages"].get(name) or entry.cubin for name in unaddressed.stages}
    if entry.log:
        print(entry.log, end="", file=sys.stderr)
    reason = None if "cubin" in outputs else Reason.OWN_PTXAS
    return Lowered(served.because(reason), outputs, dict(extras["metadata"]))


def is_offered(session: Session, triton: Imported) -> bool:
    """Whether the server could compile for this process, as far as is known without a kernel."""
    try:
        keyed_variables()
        if session.pipeline.select_in_bundles(selector_for(triton)):
            return False  # what a bundle holds waits for no server
        return not isinstance(session.pipeline.select(selector_for(triton)).server, Fault)
    except (CacheError, Unshareable):
        return False


def _serve(session: Session, triton: Imported, unaddressed: TritonRequest) -> Served | Lowered:
    pipeline, selector = session.pipeline, selector_for(triton)

    def request_for(selection: Selection) -> TritonRequest:
        if not (selection.own and selection.own.fingerprint == triton.fingerprint):
            raise Unshareable(Reason.PATCHED_TRITON, "its files have changed since its import")
        return with_assembly(unaddressed, assembler=selection.identity)

    if hit := pipeline.from_bundles(selector, lambda selection: [request_for(selection)]):
        return Served(hit.cached, hit.outcome)
    request = request_for(selection := pipeline.select(selector))
    if isinstance(lookup := pipeline.look_up(request, selection)(), Fault):
        if lookup.failure:
            return Lowered.by_triton(lookup.reason, lookup)
        has_none = lookup.reason is Reason.NO_WORKER
        is_unknown = isinstance(selection.server, Fault)
        is_exporting = pipeline.recorder and not session.faults.strict
        if selector.is_optional and (has_none or is_unknown) and not is_exporting:
            if not has_none:
                session.faults.warn(lookup, "compiling locally")
            return Lowered.by_triton(Reason.NO_TRITON)
    return pipeline.complete(request, selection, lookup, lambda _, done: _lower(request, done))


def _lower(request: TritonRequest, is_cancelled: IsCancelled | None) -> Assembled:
    try:
        with _cores:
            return lower(request, is_cancelled)
    except Cancelled:
        raise
    except Exception as error:
        pass_on_interrupt(error)
        raise Failure(TRITON.stage, repr(error)) from error


def _count_cores() -> None:
    """In an outage, all the configs that were sent ahead fall back at once."""
    global _cores
    _cores = threading.Semaphore(len(os.sched_getaffinity(0)))


_cores: threading.Semaphore
_count_cores()
os.register_at_fork(after_in_child=_count_cores)
