"""One Triton compile, from its IR to a cubin."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, Protocol

from cukiln_compilers.compiler import with_assembly
from cukiln_compilers.framework import Batch, Compilation, IsCancelled, Made, Selection, Served
from cukiln_compilers.processes import Cancelled
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.capture import BackEnd, FileNamer, Hooked
from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.kernel_facts import facts_of
from cukiln_compilers.triton.lowering import Lowering, assemble
from cukiln_compilers.triton.request import TritonRequest
from cukiln_core import log
from cukiln_core.errors import CannotCache, Fault, Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Label

# Less IR than this takes a few tenths of a second at most. The trip to a worker would add a good
# part of that, and gains nothing unless other kernels are compiled beside it.
_QUICK_IR_CHARACTERS = 20_000


class RunningSweep(Protocol):
    batch: Batch
    compile_seconds: float

    def preview_later_configs(self, send: Callable[[Any, Any, Any], None]) -> None:
        """Gives `send` the source, options and IR of each, the first time that it is called."""


# This is set while the thread times a config.
running_sweep: ContextVar[RunningSweep | None] = ContextVar("running sweep", default=None)


class IrRequests:
    """Serves the IR of one `triton.compile`, and sends ahead the rest of its sweep."""

    def __init__(
        self, hooked: Hooked, backend: Any, language: Any, stages: list[str], context: Any
    ) -> None:
        self.context = context  # MLIR's, in which the frontend has run
        self._hooked, self._backend, self._language = hooked, backend, language
        self._stages, self._sweep = stages, running_sweep.get()
        self.workers_failure: Fault | None = None  # to report if Triton's own stages succeed

    def serve(self, back_end: BackEnd, request: TritonRequest) -> Served:
        """Raises CannotCache, or Failure. With a ptxas that no key can name, it has no cubin."""
        if not back_end.can_key_ptxas:
            ptx = self.serve_as_it_is(back_end, request.without_ptxas())
            return ptx.because(TritonReason.OWN_PTXAS)
        if not back_end.has_own_ptxas or back_end.has_own_libraries:
            return self.serve_as_it_is(back_end, request)
        whole = _WithOwnPtxas(self, back_end, request)
        return whole.with_outcome_of_ptx(self._hooked.cache.serve(whole))

    def serve_as_it_is(self, back_end: BackEnd, request: TritonRequest) -> Served:
        lowering = _IrCompilation(self, back_end, request)
        if not self._sweep:
            return self._hooked.cache.serve(lowering)
        if not request.own_files:
            lowering.wait_with(functools.partial(self._sweep.preview_later_configs, self._send))
        return self._sweep.batch.serve(lowering)

    def is_quick(self, request: TritonRequest) -> bool:
        return not self._sweep and len(request.ir) < _QUICK_IR_CHARACTERS

    def reason_if_no_fault(self, request: TritonRequest, fault: Fault) -> StrEnum | None:
        """Gives the reason to count, if a compile here is no fault. Raises CannotCache."""
        if fault.failure:  # only Triton's own stages give the error with its real paths
            self.workers_failure = fault
            raise CannotCache(fault.reason, fault.detail)
        is_for_no_worker = request.own_files and fault.reason is Reason.NO_WORKER
        return TritonReason.OWN_LIBRARY if is_for_no_worker else None

    def _send(self, source: Any, options: Any, module: Any) -> None:
        assert self._sweep
        back_end = BackEnd(self._hooked, self._backend, options)
        files = FileNamer(self._hooked.cache.file_names(), back_end.capability)
        request = back_end.request(self._language, self._stages, module, files)
        request = request._replace(kernel_facts=facts_of(source))
        request = request.without_ptxas() if back_end.has_own_ptxas else request
        self._sweep.batch.add(_IrCompilation(self, back_end, request))
        self._sweep.batch.send()


class _IrCompilation(Compilation):
    def __init__(self, requests: IrRequests, back_end: BackEnd, captured: TritonRequest) -> None:
        self._requests, self._back_end, self._captured = requests, back_end, captured
        self.selector, self.is_quick = back_end.selector, requests.is_quick(captured)
        self.label = Label(captured.kernel, captured.assembly.target, captured.assembly.mode)
        self._preview: Callable[[], None] | None = None
        self._has_workers = False
        self._begun: Lowering | None = None

    def wait_with(self, preview: Callable[[], None]) -> None:
        self._preview = preview

    def request(self, selection: Selection) -> TritonRequest:
        self._has_workers = not isinstance(selection.server, Fault)
        self.while_waiting = self._preview if self._has_workers else None
        return with_assembly(self._captured, compiler=self._back_end.identity_in(selection))

    def start_early(self, is_cancelled: IsCancelled) -> None:
        """Stops before ptxas, which only the holder of the lease runs."""
        with suppress(Cancelled), _as_failure():
            self._begun = self._lowering()
            self._begun.to_ptx(is_cancelled)

    def before_fallback(self, selection: Selection, fault: Fault) -> StrEnum | None:
        return self._requests.reason_if_no_fault(self._captured, fault)

    def run(
        self, toolkit: Toolkit, request: TritonRequest, is_cancelled: IsCancelled | None
    ) -> Made:
        begun, self._begun = self._begun, None
        with _as_failure():
            made = (begun or self._lowering()).finish(is_cancelled).made
        self._back_end.require_unchanged_files()
        return made

    def _lowering(self) -> Lowering:
        return Lowering(self._captured, self._back_end.libraries, self._requests.context)


class _WithOwnPtxas(_IrCompilation):
    """A compile whose ptxas is not the wheel's.

    No worker can make its cubin, but one can make its PTX, as can a bundle.
    """

    _ptx: Served | None = None

    def before_fallback(self, selection: Selection, fault: Fault) -> StrEnum | None:
        """Fetches the PTX, and counts the compile here as no fault.

        If the cache is at fault, the request for the PTX will say so.
        """
        self._serve_ptx()  # here, since `run` may hold a lock that this too could need
        return TritonReason.OWN_PTXAS

    def run(
        self, toolkit: Toolkit, request: TritonRequest, is_cancelled: IsCancelled | None
    ) -> Made:
        if not self._ptx and (self.is_quick or not self._has_workers):
            return super().run(toolkit, request, is_cancelled)
        ptx = self._serve_ptx()
        with _as_failure():
            cubin = assemble(request, json.loads(ptx.outputs["extras"])["stages"]["ptx"])
        self._back_end.require_unchanged_files()
        return Made({**ptx.outputs, "cubin": cubin}, ptx.log)

    def with_outcome_of_ptx(self, served: Served) -> Served:
        """Gives a fallback the outcome of its request for the PTX.

        A client that may not upload always assembles, so it counts what became of the PTX.
        """
        if not (self._ptx and served.outcome == "fallback"):
            return served
        reason = self._ptx.reason or served.reason
        return served._replace(
            outcome=self._ptx.outcome, reason=reason, second_key=self._ptx.cached.key
        )

    def _serve_ptx(self) -> Served:
        if not self._ptx:
            request = self._captured.without_ptxas()
            self._ptx = self._requests.serve_as_it_is(self._back_end, request)
        return self._ptx


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:
        log.pass_on_interrupt(error)
        raise Failure(TRITON.stage, repr(error)) from error
