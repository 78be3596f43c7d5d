"""Compiles on this machine: under a lease, or because the cache has not answered."""

import time
from typing import TYPE_CHECKING

from cukiln._faults import is_confirmed
from cukiln._session import Session
from cukiln_compilers.framework import Compilation, IsCancelled, OwnCompiler, Selection, Served
from cukiln_compilers.processes import Cancelled
from cukiln_core import log
from cukiln_core.entries import CachedResult, OutputEntry, encode_entry
from cukiln_core.errors import Fault, Reason
from cukiln_core.requests import FinalRequest, final_key, is_shared

if TYPE_CHECKING:
    from cukiln._fetching import Fetch
    from cukiln._uploads import Lease


def compile_here(
    session: Session,
    compilation: Compilation,
    selection: Selection,
    request: FinalRequest,
    answer: "Lease | Fault",
    fetch: "Fetch | None",
) -> Served:
    """Compiles, and keeps the result. `answer` came from `fetch`, if there is one."""
    if isinstance(answer, Fault):
        return _fall_back(session, compilation, selection, request, answer, fetch)
    assert fetch and selection.own
    made = _run(compilation, selection.own, request, None)
    return _upload(session, selection.own, made, fetch, answer)


def _upload(
    session: Session, own: OwnCompiler, made: CachedResult, fetch: "Fetch", lease: "Lease"
) -> Served:
    if not own.is_unchanged():
        return Served(made, "fallback", Reason.COMPILER_CHANGED)
    session.cache.store(made)
    fetch.upload(lease, made)
    return Served(made, "compiled")


def _fall_back(
    session: Session,
    compilation: Compilation,
    selection: Selection,
    request: FinalRequest,
    fault: Fault,
    fetch: "Fetch | None",
) -> Served:
    """Compiles because of a fault, unless the server or another process is done first."""
    racing_fetch = fetch if fetch and fetch.is_racing else None  # the server is still at it
    cache, faults, key = session.cache, session.faults, final_key(request)
    harmless_reason = compilation.before_fallback(selection, fault)
    # After a timeout the kernel may be at fault, which only a compile here can show.
    if fault.reason is Reason.NO_WORKER and not (
        harmless_reason or (fetch and fetch.has_timed_out)
    ):
        session.toolchains.note_a_fallback(selection)
        faults.raise_if_strict(fault)
    if cached := cache.look_up(key):
        if is_confirmed(fault) and not harmless_reason:
            faults.warn(fault, "using the local cache")
        return Served(cached, "local_hit")
    if fault.failure and not (selection.own or selection.can_retry_with_own):
        raise fault.failure
    own = selection.require_own(fault)
    if fault.reason is Reason.NO_SERVER and not harmless_reason:
        faults.report(fault)

    # A job goes on after its waiter's timeout, and may end before the compile here times out too.
    late_fetch = fetch if fault.failure and fault.failure.kind == "timeout" else None
    if late_fetch:
        late_fetch.keep_looking()
    open_fetch = racing_fetch or late_fetch

    def is_made_elsewhere() -> bool:
        return bool((open_fetch and open_fetch.has_won()) or cache.look_up(key))

    with cache.lock(key, compilation.patience, compilation.lock_group) as is_held:
        made = None
        if not is_made_elsewhere():
            try:
                is_alone = is_held and not open_fetch
                made = _run(compilation, own, request, None if is_alone else is_made_elsewhere)
            except Cancelled:
                log.debug("%s was made elsewhere first", key)
        if not made and (cached := cache.look_up(key)):  # by another process of this machine
            session.budget.pay_back(cached)
            return Served(cached, "local_hit")
        if late_fetch and not made and late_fetch.has_won():
            late = late_fetch.wait(None)
            if isinstance(late, Served) and not compilation.objection_to(late.cached):
                return late
        if racing_fetch:
            if isinstance(answer := racing_fetch.end_race(), Fault):
                fault, harmless_reason = answer, compilation.before_fallback(selection, answer)
            elif not isinstance(answer, Served):
                made = made or _run(compilation, own, request, None)
                return _upload(session, own, made, racing_fetch, answer)
            elif not compilation.objection_to(answer.cached):
                return answer
        elif not is_held:
            cache.warn_of_stuck_lock()
        made = made or _run(compilation, own, request, None)
        if fault.reason not in (Reason.NOT_INSTALLED, Reason.HOLDER_SLOW) and not harmless_reason:
            faults.report(fault)
        if is_shared(request) and own.is_unchanged():
            cache.store(made)
    return Served(made, "fallback", harmless_reason or fault.reason)


def compile_uncached(compilation: Compilation, selection: Selection, obstacle: Fault) -> Served:
    """Compiles and stores nothing, since the result depends on something outside the key."""
    request = compilation.uncached_request(selection)
    log.debug("compiling here, and storing nothing: %s", obstacle)
    own = selection.require_own(obstacle)
    return Served(_run(compilation, own, request, None), "fallback", obstacle.reason)


def _run(
    compilation: Compilation,
    own: OwnCompiler,
    request: FinalRequest,
    is_cancelled: IsCancelled | None,
) -> CachedResult:
    started = time.monotonic()
    made = compilation.run(own.toolkit, request, is_cancelled)
    seconds = round(time.monotonic() - started if made.seconds is None else made.seconds, 3)
    key = final_key(request)
    entry = OutputEntry(key, request.assembly, request.flags, made.log, seconds, made.outputs)
    return CachedResult(None, entry, {key: encode_entry(entry)})
