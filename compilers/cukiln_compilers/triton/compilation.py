"""One Triton compile, from its IR to a cubin."""

import functools
import json
import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from cukiln_compilers.compiler import with_assembly
from cukiln_compilers.framework import (
    Batch,
    Cache,
    Compilation,
    IsCancelled,
    Made,
    Selection,
    Selector,
    Served,
)
from cukiln_compilers.processes import Cancelled
from cukiln_compilers.toolkit import Toolkit
from cukiln_compilers.triton import TritonReason
from cukiln_compilers.triton.capture import Call, capture, require_true_places
from cukiln_compilers.triton.compiler import TRITON
from cukiln_compilers.triton.install import Imported
from cukiln_compilers.triton.lowering import lower
from cukiln_compilers.triton.request import TritonRequest
from cukiln_compilers.triton.variables import MODE_VARIABLES
from cukiln_core import log
from cukiln_core.errors import CannotCache, Fault, Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Label


class RunningSweep(Protocol):
    batch: Batch
    compile_seconds: float

    def preview_later_configs(self, send: Callable[[Any, Any], None]) -> None:
        """Gives `send` the options and the IR of each, the first time that it is called."""


# It is set while this thread times a config.
running_sweep: ContextVar[RunningSweep | None] = ContextVar("running sweep", default=None)


class Lowered(NamedTuple):
    served: Served
    outputs: dict[str, str | bytes]  # by stage. Triton itself runs any other
    metadata: dict[str, Any]
    fault: Fault | None = None  # to report if Triton's own stages succeed
    sweep: RunningSweep | None = None


def selector_for(cache: Cache, triton: Imported) -> Selector:
    is_optional = not cache.is_named("triton")
    return Selector(TRITON, None, triton.toolkit, is_optional, MODE_VARIABLES)


def lower_through(cache: Cache, triton: Imported, call: Call) -> Lowered:
    sweep = running_sweep.get()

    def by_triton(reason: StrEnum, fault: Fault | None = None) -> Lowered:
        return Lowered(Served.by_stock(reason), {}, {}, fault, sweep)

    def send(options: Any, module: Any) -> None:
        assert sweep
        sweep.batch.add(_Lowering(cache, triton, call._replace(options=options, module=module)))
        sweep.batch.send()

    lowering = None
    try:
        lowering = _Lowering(cache, triton, call)
        if sweep:
            lowering.while_waiting = functools.partial(sweep.preview_later_configs, send)
        served = (sweep.batch if sweep else cache).serve(lowering)
        extras = json.loads(served.outputs["extras"])
        require_true_places(lowering.captured, extras["stages"].get("ptx", ""))
    except CannotCache as obstacle:
        log.debug("leaving a kernel to Triton: %s", obstacle)
        return by_triton(obstacle.reason, lowering.workers_failure if lowering else None)
    except Failure as failure:  # from the text, so the real paths may be missing from its message
        return by_triton(Reason.INTERNAL_ERROR, Fault(Reason.INTERNAL_ERROR, failure.first_line))
    stages, cubin = lowering.captured.stages, served.outputs["cubin"]
    outputs = {name: extras["stages"].get(name) or cubin for name in stages}
    if served.log:
        print(served.log, end="", file=sys.stderr)
    reason = None if "cubin" in outputs else TritonReason.OWN_PTXAS
    return Lowered(served.because(reason), outputs, dict(extras["metadata"]), None, sweep)


class _Lowering(Compilation):
    def __init__(self, cache: Cache, triton: Imported, call: Call) -> None:
        """Raises CannotCache."""
        self._cache, self._triton = cache, triton
        self.captured = captured = capture(call, cache.file_names())
        self.selector = selector_for(cache, triton)
        self.label = Label(captured.kernel, captured.assembly.target, captured.assembly.mode)
        self.workers_failure: Fault | None = None

    def request(self, selection: Selection) -> TritonRequest:
        if not (selection.own and selection.own.fingerprint == self._triton.fingerprint):
            raise CannotCache(
                TritonReason.PATCHED_TRITON, "its files have changed since its import"
            )
        return with_assembly(self.captured, compiler=selection.identity)

    def before_fallback(self, selection: Selection, fault: Fault) -> None:
        if fault.failure:  # only Triton's own stages give the error with its real paths
            self.workers_failure = fault
            raise CannotCache(fault.reason, fault.detail)
        has_no_worker = fault.reason is Reason.NO_WORKER
        is_offered = not (has_no_worker or isinstance(selection.server, Fault))
        is_exporting = self._cache.is_exporting and not self._cache.is_strict
        if self.selector.is_optional and not (is_offered or is_exporting):
            if not has_no_worker:
                self._cache.report(fault, may_raise=False)
            raise CannotCache(TritonReason.NO_TRITON)

    def run(
        self, toolkit: Toolkit, request: TritonRequest, is_cancelled: IsCancelled | None
    ) -> Made:
        try:
            return lower(request, is_cancelled).made
        except Cancelled:
            raise
        except Exception as error:
            log.pass_on_interrupt(error)
            raise Failure(TRITON.stage, repr(error)) from error
