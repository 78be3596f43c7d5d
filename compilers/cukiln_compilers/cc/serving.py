"""Answers one call of a compiler, in the helper: from the cache, or by the real compiler."""

import contextlib
import hashlib
import os
import re
import time
from enum import StrEnum

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.caller import Call, Caller, CallerGone, ProcessResult
from cukiln_compilers.cc.inputs import Change, Inputs
from cukiln_compilers.cc.outputs import PieceMissing, pack, unpack
from cukiln_compilers.cc.request import ROUTE, CcRequest
from cukiln_compilers.cc.running import Run
from cukiln_compilers.cc.unit import Unit, selector_of
from cukiln_compilers.framework import (
    Cache,
    Compilation,
    IsCancelled,
    Made,
    Selection,
    Served,
    Work,
)
from cukiln_compilers.processes import Cancelled
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import CannotCache, Error, Fault, Reason
from cukiln_core.replies import Failure

# Such a call compiles nothing, so it is not counted.
_QUESTION = re.compile(r"--?(v|V|version|help.*|h|dump\w+|print-.*|list-gpu-\w+|(code|arch)-ls)")
# A call tries one more entry only when a header changes that none of those so far has listed.
_MAX_ENTRIES_TRIED = 100
_MAX_CHANGES_NAMED = 20


class _Compilation(Compilation):
    is_quick = True  # no worker could take it, so it always asks for the lease
    # Whoever began first will end first. This bounds the wait for a compiler that is stuck.
    patience = 600

    def __init__(self, unit: Unit, caller: Caller, run: Run, request: CcRequest) -> None:
        self.selector, self.label = selector_of(unit.driver.toolkit), unit.label
        self._unit, self._caller, self._run, self._request = unit, caller, run, request

    def request(self, selection: Selection) -> CcRequest:
        if selection.identity != self._request.assembly.compiler:
            raise CannotCache(CcReason.FILE_CHANGED, "the compiler")
        return self._request

    def before_fallback(self, selection: Selection, fault: Fault) -> StrEnum | None:
        return CcReason.NOT_UPLOADED if fault.reason is Reason.NO_WORKER else None

    def run(self, toolkit: Toolkit, request: CcRequest, is_cancelled: IsCancelled | None) -> Made:
        """Compiles, and packs the outputs.

        Once it has begun it goes on, since a compiler that is stopped may leave children.
        """
        if is_cancelled and is_cancelled():
            raise Cancelled
        began_at, tracked = time.monotonic(), self._run.compile()
        ran = self._run.ran
        assert ran

        def release() -> None:
            if not self._unit.cache.is_strict:  # which must still be able to fail the call
                self._caller.finish(ran)

        return pack(self._unit, ran, tracked, began_at, release)


class CallHandler:
    def __init__(self, cache: Cache, caller: Caller, call: Call) -> None:
        self._cache, self._caller, self._call = cache, caller, call
        self._program = os.path.basename(call.command[0])
        self._work = Work.begin(self._program, ROUTE)._replace(began_at=call.began_at)
        self._run: Run | None = None
        self._ran: ProcessResult | None = None
        self._note = ""

    def answer(self) -> None:
        if all(map(_QUESTION.fullmatch, self._call.command[1:])):
            self._caller.run_the_real_one()
            return
        try:
            served = self._cache.guard(self._serve, self._note_the_error, _is_callers_end)
        except CallerGone:
            return
        except Error as error:
            self._cache.count_failure(self._work, None, error)
            self._caller.finish(ProcessResult(1, b"", os.fsencode(f"cukiln: {error}\n")))
            return
        is_wanted = self._call.environment.get("CUKILN_LOG_LEVEL", "").strip().lower() == "debug"
        note = f"cuKiln: {self._work.kernel} is not cached: {self._note}\n" if is_wanted else ""
        if ran := self._ran or (self._run and self._run.ran):
            self._cache.count(served, self._work._replace(ended_at=self._caller.answered_at))
            self._caller.finish(ran._replace(stderr=ran.stderr + os.fsencode(self._note and note)))
        elif self._cache.has_summary:
            with self._cache.waiting(self._work.kernel, ROUTE):
                self._caller.wait_for_the_real_one(note)
            self._count_the_real_one(served)
        else:
            self._count_the_real_one(served)
            self._caller.run_the_real_one(note)

    def _count_the_real_one(self, served: Served) -> None:
        # Build systems probe gcc and clang with many calls that are meant to fail.
        if self._program == "nvcc" and self._run and (ran := self._run.failed):
            said = (ran.stderr or ran.stdout).decode(errors="replace")
            self._cache.count_failure(self._work, None, Failure(ROUTE, said))
        else:
            self._cache.count(served, self._work)

    def _serve(self) -> Served:
        try:
            unit = Unit(self._cache, self._call)
            self._work = self._work._replace(kernel=unit.name)
            return self._find_or_compile(unit)
        except CannotCache as obstacle:
            self._note = str(obstacle)
            return Served.by_stock(obstacle.reason)
        except OSError as error:  # the compiler will say what is wrong with the file
            self._note = str(error)
            return Served.by_stock(CcReason.UNUSUAL_FILE)

    def _find_or_compile(self, unit: Unit) -> Served:
        self._run, request = Run(unit, self._caller), unit.request
        for _ in range(_MAX_ENTRIES_TRIED):
            served = self._cache.serve(_Compilation(unit, self._caller, self._run, request))
            if self._run.ran:
                return served
            inputs = Inputs.from_bytes(served.outputs["inputs"])
            changes = [*inputs.changes_in(unit)]
            try:
                if not changes:
                    self._ran = unpack(unit, inputs, served.outputs)
                    return served
            except PieceMissing as missing:
                changes = [("a piece of its output", "was evicted", str(missing))]
            self._cache.count_use(served)
            request = request._replace(changes=[*request.changes, *_shortened(changes)])
        raise CannotCache(CcReason.FILE_CHANGED, "its headers have changed in too many ways")

    def _note_the_error(self) -> Served:
        self._note = "cuKiln has met an error of its own"
        return Served.by_stock(Reason.INTERNAL_ERROR)


def get_ready(cache: Cache, call: Call) -> None:
    """Gets to know the usual compilers, while the program is still starting."""
    variable = call.environment.get
    toolkit = variable("CUDA_HOME") or variable("CUDA_PATH")
    for command in (
        [variable("CC", "gcc"), "-shared", "-xc"],
        [variable("CXX", "c++"), "-c", "-xc++"],
        [f"{toolkit}/bin/nvcc" if toolkit else "nvcc", "-c", "-x", "cu"],
    ):
        with contextlib.suppress(CannotCache, Error, OSError):
            unit = Unit(cache, call._replace(command=[*command, __file__, "-o", f"{__file__}.o"]))
            cache.select(selector_of(unit.driver.toolkit))


def _shortened(changes: list[Change]) -> list[list[str]]:
    named, rest = changes[:_MAX_CHANGES_NAMED], changes[_MAX_CHANGES_NAMED:]
    more = f"{len(rest)} more files", "changed", hashlib.sha256(ascii(rest).encode()).hexdigest()
    return [*map(list, [*named, *([more] if rest else [])])]


def _is_callers_end(error: Exception) -> bool:
    return isinstance(error, CallerGone)
