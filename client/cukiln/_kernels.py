"""One cuTile Python compile: the source route if capture succeeds, else the bytecode route."""

import builtins
import contextlib
import warnings
from typing import TYPE_CHECKING, NamedTuple

from cukiln._attempt import Attempt, Served
from cukiln._capture.request import capture
from cukiln._capture.values import Uncapturable
from cukiln._paths import FileNames, PathMap
from cukiln_core.errors import Error
from cukiln_core.mode import CodegenMode
from cukiln_core.reasons import Reason
from cukiln_core.requests import Assembly, BytecodeRequest
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import Json
from cukiln_worker.compilers.cutile import versions
from cukiln_worker.compilers.cutile.calls import KernelCall
from cukiln_worker.compilers.cutile.entry_points import Compiled, Wanted

if TYPE_CHECKING:
    from cukiln_core.checks.report import Findings


class KernelOutput(NamedTuple):
    compiled: Compiled
    served: Served | None  # None when no cubin was wanted


def compile_kernel(
    call: KernelCall,
    wanted: Wanted,
    mode: CodegenMode,
    memcheck: bool,
    path_map: PathMap,
    attempt: Attempt,
) -> KernelOutput:
    assembly = Assembly(attempt.toolchain.assembler, call.target or "", mode, memcheck)
    # Bytecode that the caller takes away keeps its real paths: it is not ours to share.
    names = FileNames(path_map if wanted.cubin else PathMap(enabled=False))
    if wanted != Wanted() or call.wants_dumps:
        attempt.reason = Reason.WANTS_DUMPS
    elif not _has_our_frontend(attempt.toolchain, call):
        attempt.reason = Reason.OTHER_FRONTEND
    elif output := _by_source(call, assembly, names, attempt):
        return output
    return _by_bytecode(call, wanted, assembly, names, attempt)


def _by_source(
    call: KernelCall, assembly: Assembly, names: FileNames, attempt: Attempt
) -> KernelOutput | None:
    try:
        request = capture(call, assembly, attempt.toolchain, names)
    except (Uncapturable, RecursionError) as obstacle:
        attempt.reason = getattr(obstacle, "reason", Reason.UNSENDABLE_VALUE)
        return None
    served = attempt.fetch(request)
    if not (served and (source := served.answer.source)):
        return None
    for category, message in source.warnings:
        warnings.warn(message, _warning_class(category), stacklevel=2)
    findings = _findings(source.findings, names.real_paths)
    return KernelOutput(Compiled(served.answer.cubin.cubin, source.symbols, None, findings), served)


def _by_bytecode(
    call: KernelCall, wanted: Wanted, assembly: Assembly, names: FileNames, attempt: Attempt
) -> KernelOutput:
    from cukiln_worker.compilers.cutile import frontend

    version = call.bytecode_version or attempt.bytecode_version()
    output = frontend.run_frontend(call, assembly.mode, version, names.name, keep_ir=wanted.ir)
    if not wanted.cubin:
        return KernelOutput(Compiled(None, output.symbols, output.stock_result), None)
    attempt.frontend_succeeded_here()
    request = BytecodeRequest(assembly, output.bytecode, call.function.__name__)
    try:
        if output.link_flags:
            served = attempt.assemble_uncached(request, output.link_flags, names.real_paths)
        else:
            served = attempt.finish(request, names.real_paths)
    except Exception as error:
        if not isinstance(error, Error):
            with contextlib.suppress(Exception):  # the dump is wanted; the error is this one
                frontend.write_crash_dump(call, assembly.mode, version)
        raise
    cubin, findings = served.answer.cubin.cubin, _findings(output.findings, {})
    return KernelOutput(Compiled(cubin, output.symbols, output.stock_result, findings), served)


def _has_our_frontend(toolchain: Toolchain, call: KernelCall) -> bool:
    has_our_checks = not call.policy or toolchain.checks_version == CHECKS_VERSION
    return toolchain.frontend == versions.frontend_version() and has_our_checks


def _findings(sent: Json, real_paths: dict[str, str]) -> list["Findings"]:
    if not sent:
        return []
    from cukiln_core.checks.report import Findings

    return [Findings.from_json(each, real_paths) for each in sent]


def _warning_class(name: str) -> type[Warning]:
    found = getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else UserWarning
