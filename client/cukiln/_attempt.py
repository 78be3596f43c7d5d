"""One compile's way to a cubin: the local cache, the server, and last this machine's assembler."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cukiln._faults import Faults
from cukiln._local_cache import LocalCache
from cukiln._remote import Remote
from cukiln._toolchains import Toolchains
from cukiln_core import limits
from cukiln_core.entries import Answer, CubinEntry, encode_entry
from cukiln_core.errors import CacheError
from cukiln_core.keys import bytecode_key, key_of
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure, Outcome
from cukiln_core.requests import BytecodeRequest, Request
from cukiln_core.toolchains import Toolchain
from cukiln_worker.compilers.cutile import versions

_NOT_YET_FAULTS = (Reason.REFUSED, Reason.NOT_INSTALLED)


class Parts(NamedTuple):
    """What a client keeps between compiles."""

    remote: Remote
    cache: LocalCache
    toolchains: Toolchains
    faults: Faults


class Served(NamedTuple):
    answer: Answer
    outcome: Outcome


class Attempt:
    """Holds what one compile has learned, so that it never asks a failing server twice."""

    def __init__(self, parts: Parts, timeout: float | None) -> None:
        self._parts = parts
        self._timeout = timeout
        self._own = parts.toolchains.own_assembler()
        self._insists = parts.faults.strict or self._own is None
        # Why the server cannot give this cubin. Reported only once a compile here has succeeded,
        # since until then the kernel itself may be the cause.
        self._setback: CacheError | Failure | None = None
        self._toolchain: Toolchain | None = None
        self.reason: Reason | None = None

    def bytecode_version(self, for_a_cubin: bool) -> str:
        """The one that cuda-tile would pick beside the chosen assembler."""
        if self._own and not for_a_cubin:
            return self._own_toolchain().bytecode_version
        if self.toolchain.frontend == versions.frontend_version():
            return self.toolchain.bytecode_version
        if self._own:
            return self._own_toolchain().bytecode_version
        return versions.newest_up_to(self.toolchain.bytecode_version)

    def fetch(self, request: Request) -> Served | None:
        """From the local cache or the server. None means that a stage must run here."""
        key = key_of(request)
        if answer := self._parts.cache.answer(key):
            return Served(answer, "local_hit")
        if self._setback:
            return None
        patience = limits.REQUEST_SECONDS if self._insists else limits.QUEUE_SECONDS
        try:
            with self._parts.remote.reach(self._insists) as api:
                answer = api.look_up(key)
                served = Served(answer, "hit") if answer else None
                served = served or Served(*api.compile(request, key, self._timeout, patience))
        except (CacheError, Failure) as setback:
            self._suffer(setback)
            return None
        self._parts.remote.has_served()
        self._parts.cache.store(served.answer)
        return served

    def frontend_succeeded_here(self) -> None:
        """If only the source was at fault on the server, the bytecode may still go there."""
        match self._setback:
            case Failure(kind="frontend") as failure:
                self._setback, self.reason = None, Reason.WORKER_FAILED
                self._parts.faults.report(_as_fault(failure))
            case CacheError(reason=Reason.REFUSED):
                self._setback, self.reason = None, Reason.REFUSED

    def finish(self, request: BytecodeRequest, real_paths: Mapping[str, str]) -> Served:
        """Gets the cubin one way or another, or raises what cuda-tile would."""
        try:
            return self.fetch(request) or self._fall_back(request)
        except Failure as failure:
            raise self._stock_error(failure, request, real_paths) from None

    def assemble_uncached(
        self, request: BytecodeRequest, flags: Sequence[str], real_paths: Mapping[str, str]
    ) -> Served:
        self.reason = Reason.FOREIGN_CALL
        try:
            return Served(self._assemble(request, flags), "fallback")
        except Failure as failure:
            raise self._stock_error(failure, request, real_paths) from None

    @property
    def toolchain(self) -> Toolchain:
        self._toolchain = self._toolchain or self._choose_toolchain()
        return self._toolchain

    def _choose_toolchain(self) -> Toolchain:
        try:
            if not self._parts.remote.url:
                raise CacheError(Reason.NOT_INSTALLED, "call cukiln.install() to use a server")
            frontend = versions.frontend_version()
            return self._parts.toolchains.of_farm(frontend, self._own, self._insists)
        except CacheError as fault:
            self._suffer(fault)
            if self._own is None:
                raise _no_assembler(fault) from None
        return self._own_toolchain()

    def _own_toolchain(self) -> Toolchain:
        assert self._own
        try:
            return self._parts.toolchains.of_this_machine(versions.frontend_version(), self._own)
        except Failure:
            # The compile will meet the same fault, and raise it as cuda-tile does.
            return versions.oldest_toolchain(self._own.identity)

    def _suffer(self, setback: CacheError | Failure) -> None:
        self._setback = setback
        if isinstance(setback, CacheError):
            if setback.reason is Reason.NO_WORKER:
                self._parts.toolchains.forget_farm(versions.frontend_version(), self._own)
            if self._parts.faults.strict and setback.reason not in _NOT_YET_FAULTS:
                raise setback

    def _fall_back(self, request: BytecodeRequest) -> Served:
        setback, key = self._setback, bytecode_key(request)
        assert setback
        if isinstance(setback, Failure) and (setback.kind == "timeout" or not self._own):
            raise setback
        fault = _as_fault(setback)
        if not self._own:
            raise _no_assembler(fault)
        with self._parts.cache.turn_to_compile(key):
            if answer := self._parts.cache.answer(key):
                return Served(answer, "local_hit")
            answer = self._assemble(request, [])
            if fault.reason is not Reason.NOT_INSTALLED:
                self._parts.faults.report(fault)
            if self._own.toolkit.stamp() == self._own.stamp:
                self._parts.cache.store(answer)
        self.reason = fault.reason
        return Served(answer, "fallback")

    def _assemble(self, request: BytecodeRequest, extra_flags: Sequence[str]) -> Answer:
        from cukiln_worker.compilers.tileiras import assemble

        if not self._own:
            raise _no_assembler(CacheError(Reason.FOREIGN_CALL, "it links files of this machine"))
        flags, started = [*request.assembly.flags, *extra_flags], time.monotonic()
        cubin, log = assemble(self._own.toolkit, request.bytecode, flags, self._timeout)
        seconds = round(time.monotonic() - started, 3)
        entry = CubinEntry(bytecode_key(request), request.assembly, flags, log, seconds, cubin)
        return Answer(None, entry, {entry.key: encode_entry(entry)})

    def _stock_error(
        self, failure: Failure, request: BytecodeRequest, real_paths: Mapping[str, str]
    ) -> Exception:
        from cukiln_worker.compilers.cutile.stock_errors import stock_error

        version = self.toolchain.assembler_version
        return stock_error(failure, request.assembly, version, self._timeout, real_paths)


def _as_fault(setback: CacheError | Failure) -> CacheError:
    if isinstance(setback, CacheError):
        return setback
    said = setback.log.strip().partition("\n")[0]
    return CacheError(Reason.WORKER_FAILED, f"its {setback.kind} gave no result: {said}")


def _no_assembler(fault: CacheError) -> CacheError:
    return CacheError(fault.reason, f"{fault.detail}; and this machine has no tileiras")
