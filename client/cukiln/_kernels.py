"""One cuTile Python compile: the source route if capture succeeds, else the bytecode route."""

import builtins
import contextlib
import warnings
from typing import TYPE_CHECKING, NamedTuple

from cukiln._attempt import Attempt, Served
from cukiln._capture.request import capture
from cukiln._capture.values import Uncapturable
from cukiln._paths import FileNames, PathMap
from cukiln._resolving import Resolved
from cukiln_core.errors import Error
from cukiln_core.reasons import Reason
from cukiln_core.requests import Assembly, BytecodeRequest
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import Json
from cukiln_worker.compilers.cutile import versions
from cukiln_worker.compilers.cutile.calls import KernelCall
from cukiln_worker.compilers.cutile.entry_points import Compiled, Wanted
from cukiln_worker.compilers.cutile.snapshot import Snapshots

if TYPE_CHECKING:
    from cukiln_core.checks.report import Findings


class KernelOutput(NamedTuple):
    compiled: Compiled
    served: Served | None  # None when no cubin was wanted


class KernelCompile:
    def __init__(
        self, resolved: Resolved, wanted: Wanted, path_map: PathMap, attempt: Attempt
    ) -> None:
        self._call, self._mode, self._memcheck = resolved
        self._wanted = wanted
        self._attempt = attempt
        # Bytecode that the caller takes away keeps its real paths: it is not ours to share.
        self._names = FileNames(path_map if wanted.cubin else PathMap(enabled=False))
        self._snapshots = Snapshots()

    def run(self) -> KernelOutput:
        call, attempt = self._call, self._attempt
        if self._wanted != Wanted() or call.wants_dumps:
            attempt.reason = Reason.WANTS_DUMPS
        elif not _has_our_frontend(attempt.toolchain, call):
            attempt.reason = Reason.OTHER_FRONTEND
        elif output := self._by_source():
            return output
        return self._by_bytecode()

    def _assembly(self) -> Assembly:
        assert self._call.target
        assembler = self._attempt.toolchain.assembler
        return Assembly(assembler, self._call.target, self._mode, self._memcheck)

    def _by_source(self) -> KernelOutput | None:
        attempt, assembly = self._attempt, self._assembly()
        try:
            request, reaches = capture(
                self._call, assembly, attempt.toolchain, self._names, self._snapshots
            )
        except Uncapturable as obstacle:
            attempt.reason = obstacle.reason
            return None
        except Exception:  # capture touches objects that the frontend may never reach
            attempt.reason = Reason.UNSENDABLE_VALUE
            return None
        served = attempt.fetch(request)
        if not (served and (source := served.answer.source)):
            return None
        for index in source.reached:
            self._snapshots.freeze(reaches[index])
        for category, message in source.warnings:
            warnings.warn(message, _warning_class(category), stacklevel=2)
        findings = _findings(source.findings, self._names.real_paths)
        return KernelOutput(
            Compiled(served.answer.cubin.cubin, source.symbols, None, findings), served
        )

    def _by_bytecode(self) -> KernelOutput:
        from cukiln_worker.compilers.cutile import frontend

        call, attempt, wanted, names = self._call, self._attempt, self._wanted, self._names
        version = call.bytecode_version or attempt.bytecode_version(wanted.cubin)
        output = frontend.run_frontend(
            call, self._mode, version, names.name, self._snapshots, keep_ir=wanted.ir
        )
        compiled = Compiled(
            None, output.symbols, output.stock_result, _findings(output.findings, {})
        )
        if not wanted.cubin:
            return KernelOutput(compiled, None)
        request = BytecodeRequest(self._assembly(), output.bytecode, call.function.__name__)
        attempt.frontend_succeeded_here()
        try:
            if output.link_flags:
                served = attempt.assemble_uncached(request, output.link_flags, names.real_paths)
            else:
                served = attempt.finish(request, names.real_paths)
        except Exception as error:
            if not isinstance(error, Error):
                with contextlib.suppress(Exception):  # the dump is wanted; the error is this one
                    frontend.write_crash_dump(call, self._mode, version)
            raise
        return KernelOutput(compiled._replace(cubin=served.answer.cubin.cubin), served)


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
