"""The work that a confined child does. Each stage takes JSON and returns JSON and bytes."""

import os
import sys
import warnings

from cukiln_core.replies import Failure
from cukiln_core.requests import BytecodeRequest, NvrtcRequest, SourceRequest
from cukiln_core.values import Json
from cukiln_worker.compilers.cutile.rebuild import compile_source
from cukiln_worker.compilers.cutile.warm_up import warm_up
from cukiln_worker.compilers.nvrtc import program
from cukiln_worker.compilers.tileiras import assemble
from cukiln_worker.compilers.toolkit import Toolkit
from cukiln_worker.sandbox.confinement import Allowance
from cukiln_worker.sandbox.trespass import try_to_trespass

_PACKAGES_IMPORTED_LATE = ("cuda.tile", "cukiln_core", "cukiln_worker")


def prepare(setup: Json) -> Allowance:
    """The last step before confinement. Says what the stage will need after it."""
    if setup["stage"] == "assembler":
        return Allowance(Toolkit(*setup["toolkit"]).files, starts_programs=True)
    if setup["stage"] == "nvrtc":
        # An include can name any path, so all is loaded now, and only headers stay readable.
        toolkit = Toolkit(*setup["toolkit"])
        program.load(toolkit)
        return Allowance([str(toolkit.header_folder)], starts_programs=True, reads_system=False)
    folders = [os.path.dirname(str(sys.modules[name].__file__)) for name in _PACKAGES_IMPORTED_LATE]
    return Allowance(folders, starts_programs=False)


def rehearse(setup: Json) -> None:
    """What a child can do while it has no job yet."""
    if setup["stage"] == "frontend":
        warm_up()  # copies the pages that a compile writes to


def run_stage(job: Json) -> tuple[Json, bytes]:
    """Raises Failure, with what the compiler said."""
    if "bait" in job:
        return {"succeeded": try_to_trespass(job["bait"])}, b""
    started = _cpu_seconds()
    said, output = _run_compiler(job)
    return said | {"cpu_seconds": round(_cpu_seconds() - started, 3)}, output


def _cpu_seconds() -> float:
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def _run_compiler(job: Json) -> tuple[Json, bytes]:
    if job["stage"] == "assembler":
        toolkit, request = Toolkit(*job["toolkit"]), BytecodeRequest.from_json(job["request"])
        cubin, log, extras = assemble(
            toolkit, request.bytecode, request.flags, with_remarks=job["with_remarks"]
        )
        return {"log": log, "extras": extras.decode()}, cubin
    if job["stage"] == "nvrtc":
        toolkit = Toolkit(*job["toolkit"])
        return program.compile_request(toolkit, NvrtcRequest.from_json(job["request"]))
    return _run_frontend(SourceRequest.from_json(job["request"]))


def _run_frontend(request: SourceRequest) -> tuple[Json, bytes]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            output, reached = compile_source(request)
        except Exception as error:
            raise Failure("frontend", f"{type(error).__name__}: {error}") from error
    if output.link_flags:
        raise Failure("frontend", "a kernel with foreign calls compiles only on its own machine")
    # The client's own parse has already raised any warning about the text's syntax.
    said = [[w.category.__name__, str(w.message)] for w in caught if w.filename != "<unknown>"]
    return {
        "symbols": output.symbols,
        "warnings": said,
        "reached": reached,
        "findings": output.findings,
    }, output.bytecode
