"""Finds, makes and counts the entries of traces, graphs and tuning results."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, Generic, TypeVar

from cukiln_compilers.compiler import Compiler
from cukiln_compilers.framework import (
    Cache,
    Compilation,
    IsCancelled,
    Made,
    Selection,
    Selector,
    Served,
    Work,
)
from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.request import InductorRequest, Kind
from cukiln_compilers.processes import Cancelled
from cukiln_compilers.toolkit import Toolkit
from cukiln_core import log
from cukiln_core.errors import CannotCache, Fault, Reason
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly, Label
from cukiln_core.values import Json

_MODE = Optimized(3, False)  # a graph's own settings are in PyTorch's key
_MAX_NAME, _DIGEST_DIGITS = 200, 32
# The wait for another client's compile, in wait budgets. A rank's compile may itself be waiting for
# a message from this rank, so that wait must end long before the job's own timeout.
_PATIENCE, _PATIENCE_OF_A_RANK = 50, 5
_NO_PATIENCE_SECONDS = 0.01

_Result = TypeVar("_Result")


class Entries:
    """Finds, makes and counts one compiler's entries.

    Only `guarded` may be called outside the cache's guard.
    """

    def __init__(self, cache: Cache, compiler: Compiler[Any], toolkit: Toolkit) -> None:
        self.cache, self.toolkit = cache, toolkit
        self._selector = Selector(compiler, toolkit=toolkit)
        self._fingerprint = toolkit.fingerprint()
        self._has_waited_in_vain = False

    def guarded(
        self, ours: Callable[[], _Result], note: Callable[[StrEnum], None] = lambda _: None
    ) -> _Result | None:
        """Runs `ours` inside the cache's guard.

        It gives None after a fault, or if there is no key, and then tells `note` why there is none.
        """

        def unless_uncached() -> _Result | None:
            try:
                return ours()
            except CannotCache as obstacle:
                log.debug("not shared: %s", obstacle)
                note(obstacle.reason)
                return None

        return self.cache.guard(unless_uncached, lambda: None)

    def expect(self, name: str, target: str) -> None:
        self.cache.expect(Label(_label(name), target, _MODE))

    def request(
        self, kind: Kind, name: str, target: str, subject: str, facts: Mapping[str, str]
    ) -> InductorRequest:
        """Makes a request for this process's PyTorch or Helion. Raises CannotCache."""
        own = self.cache.own(self._selector)
        if not (own and own.fingerprint == self._fingerprint):
            raise CannotCache(InductorReason.PATCHED, "its files have changed since its import")
        assembly = Assembly(own.identity, target, _MODE, False)
        request: InductorRequest = self._selector.compiler.request_type.from_json(
            InductorRequest(assembly, _label(name), kind, subject, facts).to_json()
        )
        return request

    def find(self, request: InductorRequest) -> Served | None:
        return self.cache.find(_EntryCompilation(self._selector, request))

    def serve(self, request: InductorRequest, make: Callable[[], Made]) -> Served:
        """Calls `make` at most once, and not if another client is at it or has done it."""
        compilation = _EntryCompilation(self._selector, request, make)
        compilation.patience, began_at = self._patience(), time.monotonic()
        try:
            served = self.cache.serve(compilation)
        finally:
            if compilation.made_at and compilation.made_at - began_at > compilation.patience:
                self._has_waited_in_vain = True
        is_unused = compilation.made_at and served.outcome not in ("compiled", "fallback")
        return _made_twice(served) if is_unused else served

    def add(self, request: InductorRequest, made: Made, began_at: float | None = None) -> None:
        """Stores, shares and counts what the program has made already, perhaps since `began_at`."""
        work = self.begin(request)._replace(began_at=began_at or time.time())
        served = self.cache.serve(_EntryCompilation(self._selector, request, lambda: made))
        is_new = served.outcome in ("compiled", "fallback")
        self.cache.count(served if is_new else _made_twice(served), work)

    def begin(self, request: InductorRequest) -> Work:
        return Work.begin(request.kernel, request.route, request.kind)

    def count_fallback(self, kind: Kind, name: str, reason: StrEnum) -> None:
        work = Work.begin(_label(name), self._selector.compiler.route, kind)
        self.cache.count(Served.by_stock(reason), work)

    def _patience(self) -> float:
        if self._has_waited_in_vain:
            return _NO_PATIENCE_SECONDS
        budgets = _PATIENCE_OF_A_RANK if has_other_ranks() else _PATIENCE
        return max(_NO_PATIENCE_SECONDS, budgets * self.cache.wait_seconds)


class Once(Generic[_Result]):
    """Runs work of the program's, whose errors the cache must neither see nor swallow."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._work = work
        self.has_run = False
        self._results: list[_Result] = []
        self._errors: list[BaseException] = []

    def for_the_cache(self) -> _Result:
        """Does the work, and gives its result. Raises CannotCache if the work fails."""
        self.has_run = True
        try:
            self._results.append(self._work())
        except BaseException as error:
            self._errors.append(error)
            raise CannotCache(InductorReason.NOT_CACHEABLE, "it has failed") from None
        return self._results[0]

    def for_the_program(self) -> _Result:
        """Gives the result or raises the error, and does the work first if the cache has not."""
        if self._errors:
            raise self._errors.pop()  # or this object and the error's frames would keep each other
        return self._results.pop() if self._results else self._work()


class _EntryCompilation(Compilation):
    is_quick = True  # no worker could take it, so it always asks for the lease

    def __init__(
        self, selector: Selector, request: InductorRequest, make: Callable[[], Made] | None = None
    ) -> None:
        self.selector, self._request, self._make = selector, request, make
        self.label = Label(request.kernel, request.assembly.target, _MODE)
        self.lock_group = f"{request.kind.split()[0]}-"
        self.made_at = 0.0  # when `make` was called
        self._made: Made | None = None

    def request(self, selection: Selection) -> InductorRequest:
        return self._request

    def uncached_request(self, selection: Selection) -> InductorRequest:
        raise CannotCache(Reason.PRELOADED_LIBRARY, "no key can hold what PyTorch would obey")

    def before_fallback(self, selection: Selection, fault: Fault) -> StrEnum | None:
        return InductorReason.NOT_UPLOADED if fault.reason is Reason.NO_WORKER else None

    def run(self, toolkit: Toolkit, request: Any, is_cancelled: IsCancelled | None) -> Made:
        """Calls `make`, once at most.

        Once it has begun it goes on, since Inductor changes the graph as it compiles.
        """
        assert self._make
        if not self._made:
            if is_cancelled and is_cancelled():
                raise Cancelled
            self.made_at = time.monotonic()
            self._made = self._make()
        return self._made


def tuning_result(result: Json, seconds: float | None = None) -> Made:
    """Wraps a result as an entry's outputs.

    Its JSON is Python's own, in which a choice that failed can take an infinite time.
    """
    return Made({"json": json.dumps(result).encode()}, seconds=seconds)


def result_of(served: Served) -> Json:
    return json.loads(served.outputs["json"])


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_DIGEST_DIGITS]


def has_other_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _made_twice(served: Served) -> Served:
    return served._replace(outcome="fallback", reason=InductorReason.MADE_TWICE, is_uncounted=False)


def _label(name: str) -> str:
    return name[:_MAX_NAME].encode(errors="replace").decode().replace("\0", "")
