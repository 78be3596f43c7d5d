"""One Triton compile, from its IR to a cubin."""

import json
import sys
from collections.abc import Callable
from typing import Any

from cukiln import _log
from cukiln._compile.pipeline import Lookup, following_the_server
from cukiln._compile.selection import Selection, Selector
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._compile.triton_values import Imported, Lowered, sweep_ahead
from cukiln._lookups import Fault
from cukiln_compilers.compiler import with_assembly
from cukiln_compilers.processes import Assembled, Cancelled, IsCancelled
from cukiln_compilers.triton.capture import Call, Unshareable, capture, require_true_places
from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.lowering import lower
from cukiln_compilers.triton.request import TritonRequest
from cukiln_compilers.triton.variables import MODE_VARIABLES
from cukiln_core.interrupts import pass_on_interrupt
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import key_of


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
        served = following_the_server(lambda _: _serve(session, triton, call, unaddressed))
        if isinstance(served, Lowered):
            return served
        extras = json.loads((entry := served.cached.final).outputs["extras"])
        require_true_places(unaddressed, extras["stages"].get("ptx", ""))
    except Unshareable as obstacle:
        _log.debug("leaving a kernel to Triton: %s", obstacle)
        return Lowered.by_triton(obstacle.reason)
    except Failure as failure:  # from the text, so the real paths may be missing from its message
        return Lowered.by_triton(
            Reason.INTERNAL_ERROR, Fault(Reason.INTERNAL_ERROR, failure.first_line)
        )
    cubin = entry.outputs["cubin"]
    outputs = {name: extras["stages"].get(name) or cubin for name in unaddressed.stages}
    if entry.log:
        print(entry.log, end="", file=sys.stderr)
    reason = None if "cubin" in outputs else Reason.OWN_PTXAS
    return Lowered(served.because(reason), outputs, dict(extras["metadata"]))


def _serve(
    session: Session, triton: Imported, call: Call, unaddressed: TritonRequest
) -> Served | Lowered:
    pipeline, selector = session.pipeline, selector_for(triton)

    def request_for(selection: Selection) -> TritonRequest:
        if not (selection.own and selection.own.fingerprint == triton.fingerprint):
            raise Unshareable(Reason.PATCHED_TRITON, "its files have changed since its import")
        return with_assembly(unaddressed, compiler=selection.identity)

    if hit := pipeline.from_bundles(selector, lambda selection: [request_for(selection)]):
        return Served(hit.cached, hit.outcome)
    request = request_for(selection := pipeline.select(selector))
    if isinstance(lookup := _look_up(session, call, request, selection)(), Fault):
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


def _look_up(
    session: Session, call: Call, request: TritonRequest, selection: Selection
) -> Callable[[], Lookup]:
    """In a sweep, the lookup may have begun already, or its wait may begin the later configs'."""
    pipeline = session.pipeline
    if not (ahead := sweep_ahead.get()):
        return pipeline.look_up(request, selection)

    def send(options: Any, module: Any) -> None:
        captured = capture(call._replace(options=options, module=module), session.file_names())
        later = with_assembly(captured, compiler=selection.identity)
        if (key := key_of(later)) not in ahead.lookups:
            ahead.lookups[key] = pipeline.look_up(later, selection, pool=ahead.pool)

    begun = ahead.lookups.pop(key_of(request), None)
    return begun or pipeline.look_up(
        request, selection, meanwhile=lambda: ahead.send_later_configs(send)
    )


def _lower(request: TritonRequest, is_cancelled: IsCancelled | None) -> Assembled:
    try:
        return lower(request, is_cancelled)
    except Cancelled:
        raise
    except Exception as error:
        pass_on_interrupt(error)
        raise Failure(TRITON.stage, repr(error)) from error
