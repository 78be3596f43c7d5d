"""One compile's way to its output: the local cache, the server, and last this machine's own."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cukiln._faults import Faults
from cukiln._local_cache import LocalCache
from cukiln._remote import Remote
from cukiln._tally import Tally
from cukiln._toolchains import OwnCompiler, Toolchains, Wish
from cukiln_core import limits
from cukiln_core.entries import Answer, CubinEntry, encode_entry
from cukiln_core.errors import CacheError
from cukiln_core.keys import bytecode_key, key_of
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure, Outcome
from cukiln_core.requests import FinalRequest, Request, is_shared
from cukiln_core.toolchains import Toolchain
from cukiln_worker.compilers.toolkit import Toolkit

if TYPE_CHECKING:
    from cukiln_worker.compilers.tileiras import Assembled

# A refusal may be the kernel's own mistake, and having no server may be the user's choice.
_NOT_YET_FAULTS = (Reason.REFUSED, Reason.NOT_INSTALLED)

RunHere = Callable[[Toolkit], "Assembled"]


class Parts(NamedTuple):
    """What a client keeps between compiles."""

    remote: Remote
    cache: LocalCache
    toolchains: Toolchains
    faults: Faults
    tally: Tally


class Served(NamedTuple):
    answer: Answer
    outcome: Outcome
    reason: Reason | None = None  # why it left the fast path, once concluded


class Attempt:
    """Holds what one compile has learned, so that it never asks a failing server twice."""

    def __init__(self, parts: Parts, wish: Wish, timeout: float | None = None) -> None:
        self._parts = parts
        self._wish = wish
        self.timeout = timeout
        self.own = parts.toolchains.own(wish)
        self._insists = parts.faults.strict or self.own is None
        # Why the server cannot give this output. Reported only once a compile here has succeeded,
        # since until then the kernel itself may be the cause.
        self._setback: CacheError | Failure | None = None
        self._farm: Toolchain | None = None
        self.reason: Reason | None = None
        # A request that is sent ahead has all the time in the world, until someone waits for it.
        self.awaited_since = -math.inf

    def farm(self) -> Toolchain | None:
        """None if the server has no fitting toolchain to name, and this machine has its own."""
        if not (self._farm or self._setback):
            try:
                if not self._parts.remote.url:
                    raise CacheError(Reason.NOT_INSTALLED, "call cukiln.install() to use a server")
                self._farm = self._parts.toolchains.of_farm(self._wish, self.own, self._insists)
            except CacheError as fault:
                self._suffer(fault)
                self._require_own(fault)
        return self._farm

    def compiler_identity(self) -> str:
        farm = self.farm()
        return self.own.identity if self.own else str(getattr(farm, self._wish.compiler))

    def fetch(self, request: Request) -> Served | None:
        """From the local cache or the server. None means that a stage must run here."""
        key = key_of(request)
        if answer := self._parts.cache.answer(key):
            return Served(answer, "local_hit")
        if self._setback:
            return None
        try:
            with self._parts.remote.reach(self._insists) as api:
                answer = api.look_up(key)
                served = Served(answer, "hit") if answer else None
                served = served or Served(
                    *api.compile(request, key, self.timeout, self._has_waited)
                )
        except (CacheError, Failure) as setback:
            self._suffer(setback)
            return None
        self._parts.remote.has_served()
        if is_shared(request):
            self._parts.cache.store(served.answer)
        return served

    def frontend_succeeded_here(self) -> None:
        """If only the source was at fault on the server, the bytecode may still go there."""
        match self._setback:
            case Failure(kind="frontend") as failure:
                self._setback, self.reason = None, Reason.WORKER_FAILED
                self._parts.faults.report(_as_fault(failure))
            case CacheError(reason=Reason.REFUSED) if self._farm:
                self._setback, self.reason = None, Reason.REFUSED

    def finish(self, request: FinalRequest, run_here: RunHere) -> Served:
        """Gets the output one way or another, or raises the compiler's Failure."""
        if served := self.fetch(request):
            return served
        setback, key = self._setback, bytecode_key(request)
        assert setback
        if isinstance(setback, Failure) and (setback.kind == "timeout" or not self.own):
            raise setback
        own = self._require_own(fault := _as_fault(setback))
        with self._parts.cache.turn_to_make(key):
            if answer := self._parts.cache.answer(key):
                return Served(answer, "local_hit")
            answer = _answer_from(request, run_here, own)
            if fault.reason is not Reason.NOT_INSTALLED:
                self._parts.faults.report(fault)
            if is_shared(request) and own.toolkit.stamp() == own.stamp:
                self._parts.cache.store(answer)
        self.reason = fault.reason
        return Served(answer, "fallback")

    def finish_uncached(self, request: FinalRequest, run_here: RunHere, why: Reason) -> Served:
        """For what reads files of this machine that are not in the key."""
        self.reason = why
        own = self._require_own(CacheError(why, "this must be compiled where its files are"))
        return Served(_answer_from(request, run_here, own), "fallback")

    def conclude(self, served: Served) -> Served:
        """Counts the compile."""
        self._parts.tally.count(served.outcome, self.reason, served.answer.key)
        return served._replace(reason=self.reason)

    def _has_waited(self, queued_since: float) -> bool:
        patience = limits.REQUEST_SECONDS if self._insists else limits.QUEUE_SECONDS
        return time.monotonic() - max(queued_since, self.awaited_since) > patience

    def _suffer(self, setback: CacheError | Failure) -> None:
        self._setback = setback
        if isinstance(setback, CacheError):
            if setback.reason is Reason.NO_WORKER:
                self._parts.toolchains.forget_farm(self._wish, self.own)
            if self._parts.faults.strict and setback.reason not in _NOT_YET_FAULTS:
                raise setback

    def _require_own(self, fault: CacheError) -> OwnCompiler:
        if not self.own:
            detail = f"{fault.detail}; and this machine has no {self._wish.program}"
            raise CacheError(fault.reason, detail) from None
        return self.own


def _answer_from(request: FinalRequest, run_here: RunHere, own: OwnCompiler) -> Answer:
    started = time.monotonic()
    cubin, log, extras = run_here(own.toolkit)
    seconds = round(time.monotonic() - started, 3)
    key = bytecode_key(request)
    entry = CubinEntry(key, request.assembly, request.flags, log, seconds, cubin, extras)
    return Answer(None, entry, {key: encode_entry(entry)})


def _as_fault(setback: CacheError | Failure) -> CacheError:
    if isinstance(setback, CacheError):
        return setback
    return CacheError(
        Reason.WORKER_FAILED, f"its {setback.kind} gave no result: {setback.first_line}"
    )
