"""One cuTile Python compile: the source route if capture succeeds, else the bytecode route."""

import builtins
import contextlib
import math
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from cukiln._attempt import Served
from cukiln._capture.request import capture
from cukiln._capture.values import Uncapturable
from cukiln._options import CompileOptions
from cukiln._paths import FileNames
from cukiln._resolving import resolve
from cukiln._session import Session, assembling, following_the_farm
from cukiln._settings import PathMap
from cukiln._toolchains import Wish
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, BytecodeRequest, Request
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import Json
from cukiln_worker.compilers.cutile import patches, releases, versions
from cukiln_worker.compilers.cutile.calls import KernelCall
from cukiln_worker.compilers.cutile.entry_points import Compiled, Wanted
from cukiln_worker.compilers.cutile.snapshot import Reach, Snapshots

if TYPE_CHECKING:
    from cukiln._ahead import Ahead
    from cukiln_core.checks.report import Findings
    from cukiln_worker.compilers.cutile.frontend import FrontendOutput

# Nothing is served when no cubin is wanted.
KernelOutput = tuple[Compiled, Served | None]


class KernelCompile:
    """Reads all that it needs of the program when it is made, so it can be finished later."""

    def __init__(
        self, session: Session, call: KernelCall, options: CompileOptions, wanted: Wanted
    ) -> None:
        self._again = lambda: KernelCompile(session, call, options, wanted)._finish()
        self._session = session
        self._call, self._mode, self._memcheck = resolve(call, options)
        if self._call.policy:
            releases.require_checks()
        self._wanted = wanted
        self._attempt = session.attempt(Wish(frontend=versions.frontend_version()), call.timeout)
        # Bytecode that the caller takes away keeps its real paths: it is not ours to share.
        self._names = FileNames(session.path_map if wanted.cubin else PathMap(enabled=False))
        self._snapshots = Snapshots()
        self._reaches: list[Reach] = []
        self._output: FrontendOutput | None = None
        self._request = self._source_request() or self._bytecode_request()
        self._fetched: Callable[[], Served | None] = self._fetch

    def send_ahead(self, ahead: "Ahead") -> None:
        """Asks the cache in the background. What must run on this machine waits for `finish`."""
        self._attempt.awaited_since = math.inf
        self._fetched = ahead.submit(self._fetch)

    def finish(self) -> KernelOutput:
        return following_the_farm(self._finish, self._again)

    def _finish(self) -> KernelOutput:
        self._attempt.awaited_since = time.monotonic()
        served = self._fetched()
        if served and served.answer.source:
            compiled = self._as_the_worker_compiled(served)
        else:
            request = self._request if self._output else self._bytecode_request()
            assert self._output
            found = _findings(self._output.findings, {})
            compiled = Compiled(None, self._output.symbols, self._output.stock_result, found)
            if not isinstance(request, BytecodeRequest):
                return compiled, None
            served = served or self._assemble(request, self._output.link_flags)
        served = self._attempt.conclude(served)
        return compiled._replace(cubin=served.answer.cubin.cubin), served

    def _fetch(self) -> Served | None:
        if not self._request or (self._output and self._output.link_flags):
            return None
        return self._attempt.fetch(self._request)

    def _source_request(self) -> Request | None:
        call, attempt = self._call, self._attempt
        if self._wanted != Wanted() or call.wants_dumps:
            attempt.reason = Reason.WANTS_DUMPS
            return None
        if patches.patched_insides():
            attempt.reason = Reason.PATCHED_FRONTEND
            return None
        if not (farm := attempt.farm()):
            return None
        has_our_checks = not call.policy or farm.checks_version == CHECKS_VERSION
        if farm.frontend != versions.frontend_version() or not has_our_checks:
            attempt.reason = Reason.OTHER_FRONTEND
            return None
        assembly = self._assembly()
        try:
            request, self._reaches = capture(call, assembly, farm, self._names, self._snapshots)
        except Uncapturable as obstacle:
            attempt.reason = obstacle.reason
            return None
        except Exception:  # capture touches objects that the frontend may never reach
            attempt.reason = Reason.UNSENDABLE_VALUE
            return None
        return request

    def _bytecode_request(self) -> BytecodeRequest | None:
        from cukiln_worker.compilers.cutile.frontend import run_frontend

        call, names = self._call, self._names
        self._output = run_frontend(
            call, self._mode, self._bytecode_version(), names.name, self._snapshots, self._wanted.ir
        )
        if not self._wanted.cubin:
            return None
        request = BytecodeRequest(self._assembly(), self._output.bytecode, call.function.__name__)
        self._attempt.frontend_succeeded_here()
        return request

    def _as_the_worker_compiled(self, served: Served) -> Compiled:
        source = served.answer.source
        assert source
        for index in source.reached:
            self._snapshots.freeze(self._reaches[index])
        for category, message in source.warnings:
            warnings.warn(message, _warning_class(category), stacklevel=2)
        findings = _findings(source.findings, self._names.real_paths)
        return Compiled(None, source.symbols, None, findings)

    def _assemble(self, request: BytecodeRequest, link_flags: list[str]) -> Served:
        attempt, run_here = self._attempt, assembling(request, self._call.timeout, *link_flags)
        try:
            if link_flags:
                return attempt.finish_uncached(request, run_here, Reason.FOREIGN_CALL)
            return attempt.finish(request, run_here)
        except Failure as failure:
            from cukiln_worker.compilers.cutile.frontend import write_crash_dump
            from cukiln_worker.compilers.cutile.stock_errors import stock_error

            with contextlib.suppress(Exception):  # the dump is wanted; the error is the one below
                write_crash_dump(self._call, self._mode, self._bytecode_version())
            version = (attempt.farm() or self._own_toolchain()).assembler_version
            paths = self._names.real_paths
            raise stock_error(failure, request.assembly, version, attempt.timeout, paths) from None

    def _assembly(self) -> Assembly:
        assert self._call.target
        identity = self._attempt.compiler_identity()
        return Assembly(identity, self._call.target, self._mode, self._memcheck)

    def _bytecode_version(self) -> str:
        """The one that cuda-tile would pick beside the chosen assembler."""
        if self._call.bytecode_version:
            return self._call.bytecode_version
        if patched := patches.patched_bytecode_version(self._call.context.config.temp_dir):
            return patched
        farm = self._attempt.farm() if self._wanted.cubin or not self._attempt.own else None
        if farm and (farm.frontend == versions.frontend_version() or not self._attempt.own):
            return versions.newest_up_to(farm.bytecode_version)
        return self._own_toolchain().bytecode_version

    def _own_toolchain(self) -> Toolchain:
        own = self._attempt.own
        assert own
        try:
            return self._session.parts.toolchains.of_this_machine(versions.frontend_version(), own)
        except Failure:
            # The compile will meet the same fault, and raise it as cuda-tile does.
            return versions.oldest_toolchain(own.identity)


def _findings(sent: Json, real_paths: dict[str, str]) -> list["Findings"]:
    if not sent:
        return []
    from cukiln_core.checks.report import Findings

    return [Findings.from_json(each, real_paths) for each in sent]


def _warning_class(name: str) -> type[Warning]:
    found = getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else UserWarning
