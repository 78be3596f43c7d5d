"""One cuTile Python compile: the source route if capture succeeds, else the bytecode route."""

import builtins
import contextlib
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cukiln import _log
from cukiln._compile.bytecode import assembling
from cukiln._compile.fetching import abandoning
from cukiln._compile.pipeline import Lookup, SlowPath, following_the_server, obstacle_to_sharing
from cukiln._compile.selection import OwnCompiler, Selection, Selector
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._jit_variables import MODE_VARIABLES
from cukiln._lookups import Fault, Hit
from cukiln._tasks import TaskPool
from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.capture import Uncapturable, capture, with_older_names
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted
from cukiln_compilers.cutile.adapter.patches import (
    changes_assembly,
    find_patches,
    patched_bytecode_version,
)
from cukiln_compilers.cutile.adapter.snapshot import Reach, Snapshots
from cukiln_compilers.cutile.adapter.stock import is_entry_point_replaced
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.entries import CachedResult, encode_entry
from cukiln_core.interrupts import pass_on_interrupt
from cukiln_core.keys import key_of
from cukiln_core.mode import CodegenMode
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Request
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._compile.kernel_calls import Finish, KernelOutput
    from cukiln_compilers.checks.report import Findings
    from cukiln_compilers.cutile.adapter.frontend import FrontendOutput

_MODE_VARIABLES = (*MODE_VARIABLES, "EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD")


def start_kernel(
    session: Session,
    call: KernelCall,
    mode: CodegenMode,
    memcheck: bool,
    wanted: Wanted,
    pool: TaskPool | None,
) -> "Finish | None":
    """None if the program has replaced a part of cuda-tile that only the stock compiler calls."""
    selector = Selector(ASSEMBLER, versions.frontend_version(), mode_variables=_MODE_VARIABLES)
    patches = find_patches(session.memo)
    replaced = (
        ["compile_tile"] if is_entry_point_replaced() else [*filter(changes_assembly, patches)]
    )
    if replaced and not call.policy and session.toolchains.own(selector):
        _log.debug("%s goes to the stock compiler: %s is patched", call.name, replaced[0])
        return None
    if not wanted.cubin:
        output = _export_bytecode(session, selector, call, mode, wanted, patches)
        return lambda: (_as_compiled(output), None)

    session.working_set.recognize(call.name, call.target or "", mode)
    frontend = _Frontend(session, call, mode, wanted)

    def compile_with(selection: Selection) -> _KernelCompile:
        return _KernelCompile(session, selection, frontend, memcheck, patches)

    def start(only_own: bool, pool: TaskPool | None) -> "Finish":
        return compile_with(session.pipeline.select(selector, only_own)).start(pool)

    tried: list[_KernelCompile] = []

    def requests_for(selection: Selection) -> Iterable[Request | None]:
        tried.append(compile_with(selection))
        return tried[-1].requests()

    if (hit := session.pipeline.from_bundles(selector, requests_for)) and _rounds_as_here(hit):
        return lambda: tried[-1].from_bundle(hit)
    started = iter([start(False, pool)])
    return lambda: following_the_server(lambda own: (next(started, None) or start(own, None))())


class _Frontend:
    """This machine's frontend for one call. However many tries follow, it runs the kernel once."""

    def __init__(
        self, session: Session, call: KernelCall, mode: CodegenMode, wanted: Wanted
    ) -> None:
        self.call, self.mode, self.wanted = call, mode, wanted
        self.names = session.file_names()
        self.snapshots = Snapshots(session.memo)
        self.sent_ahead: tuple[SourceRequest, Toolchain] | None = None
        self._outputs: dict[str, FrontendOutput] = {}

    def run(self, version: str) -> "FrontendOutput":
        from cukiln_compilers.cutile.adapter.frontend import run_frontend

        if version in self._outputs:
            return self._outputs[version]
        if request := self.outdated_request():
            from cukiln_compilers.cutile.adapter.rebuild import compile_source

            output, _ = compile_source(request._replace(bytecode_version=version))
        else:
            given = self.call, self.mode, version, self.names, self.snapshots, self.wanted.ir
            output = run_frontend(*given)
        self._outputs[version] = output
        return output

    def outdated_request(self) -> SourceRequest | None:
        """Gives the request that was sent ahead, if the program has since changed what it reads.

        A later config's factory may do so, or the generator that `compile_many` was given. Only
        that request then holds the kernel that was asked for.
        """
        if not self.sent_ahead:
            return None
        request, toolchain = self.sent_ahead
        with contextlib.suppress(Uncapturable):
            now, _ = capture(self.call, request.assembly, toolchain, self.names, self.snapshots)
            if key_of(now) == key_of(request):
                return None
        return request


class _KernelCompile:
    """One try, with one selection of compilers."""

    def __init__(
        self,
        session: Session,
        selection: Selection,
        frontend: _Frontend,
        memcheck: bool,
        patches: list[str],
    ) -> None:
        assert frontend.call.target
        self._session = session
        self._pipeline = session.pipeline
        if recorder := self._pipeline.recorder:  # a bundle should hold source entries
            selection = selection._replace(server=recorder.toolchain_of(selection))
        self._selection = selection
        self._frontend = frontend
        self._call, self._wanted = frontend.call, frontend.wanted
        self._names, self._snapshots = frontend.names, frontend.snapshots
        self._assembly = selection.assembly(frontend.call.target, frontend.mode, memcheck)
        self._patches = patches
        self._captured = self._capture()

    def requests(self) -> list[Request | None]:
        """Those whose entries would answer it."""
        if not isinstance(self._captured, Fault | SlowPath):
            return [self._captured[0], with_older_names(self._captured[0], self._names)]
        try:
            output = self._run_frontend()
        except Exception as error:  # the kernel may need a newer version of bytecode
            _log.swallow(error, "the frontend, for a bundle's toolchain,")
            return []
        return [] if self._unshareable(output) else [self._request_for(output), self._older(output)]

    def from_bundle(self, hit: Hit) -> "KernelOutput":
        if not isinstance(self._captured, Fault | SlowPath):
            return self._as_the_worker_compiled(hit, self._captured[1])
        compiled = _as_compiled(self._run_frontend(), hit.cached.cubin.cubin)
        return compiled, Served(hit.cached, hit.outcome, self._captured.reason)

    def start(self, pool: TaskPool | None) -> "Finish":
        if isinstance(captured := self._captured, Fault):
            return self._by_bytecode(self._run_frontend_alone(), None, pool)
        if isinstance(captured, SlowPath):
            _log.debug("%s runs the frontend here: %s: %s", self._call.name, *captured)
            return self._by_bytecode(self._run_frontend_alone(), captured.reason, pool)
        (request, reaches), selection = captured, self._selection
        if pool and isinstance(selection.server, Toolchain):
            self._frontend.sent_ahead = request, selection.server
        older = with_older_names(request, self._names)
        wait = self._pipeline.look_up(request, selection, self._call.timeout, pool, older)

        def finish() -> "KernelOutput":
            with abandoning(lookup := wait()):
                compiled, served = self._after_source_lookup(lookup, reaches)
            if self._pipeline.recorder and served:
                self._record(request, served.cached)
            return compiled, served

        return finish

    def _record(self, request: SourceRequest, cached: CachedResult) -> None:
        from cukiln_compilers.cutile.compiler import FRONTEND

        if not cached.source and (own := self._selection.own):
            with contextlib.suppress(Failure):  # its cubin's entry has been recorded already
                entry = FRONTEND.entry(request, FRONTEND.run(own.toolkit, request, None), 0)
                if entry.bytecode_key == cached.key:
                    encoded = {entry.key: encode_entry(entry), **cached.encoded}
                    cached = CachedResult(entry, cached.cubin, encoded)
        if cached.source:
            self._pipeline.record(request, self._selection, cached)

    def _capture(self) -> tuple[SourceRequest, list[Reach]] | SlowPath | Fault:
        call, server = self._call, self._selection.server
        if obstacle := obstacle_to_sharing(self._selection):
            return obstacle
        if self._wanted != Wanted() or call.wants_dumps:
            return SlowPath(Reason.WANTS_DUMPS, "a worker gives only the cubin")
        if self._patches:
            return SlowPath(Reason.PATCHED_FRONTEND, ", ".join(self._patches))
        if isinstance(server, Fault):
            return server
        has_our_checks = not call.policy or server.checks_version == CHECKS_VERSION
        if server.frontend != versions.frontend_version() or not has_our_checks:
            return SlowPath(Reason.OTHER_FRONTEND, f"cuda-tile {versions.frontend_version()}")
        if self._frontend.outdated_request():
            return SlowPath(Reason.UNSENDABLE_VALUE, "it has changed since the first try")
        try:
            return capture(call, self._assembly, server, self._names, self._snapshots)
        except Uncapturable as unsendable:
            return SlowPath(unsendable.reason, unsendable.detail)

    def _after_source_lookup(self, lookup: Lookup, reaches: list[Reach]) -> "KernelOutput":
        if isinstance(lookup, Hit) and _rounds_as_here(lookup):
            return self._as_the_worker_compiled(lookup, reaches)
        output = self._run_frontend()  # which raises if the kernel is at fault
        # If only the source was at fault on the server, the bytecode may still go there.
        match lookup:
            case Hit():
                return self._by_bytecode(output, Reason.OTHER_ROUNDING, None)()
            case Fault(failure=Failure(kind="frontend")):
                self._session.faults.report(lookup)
                return self._by_bytecode(output, lookup.reason, None)()
            case Fault(reason=Reason.REFUSED):
                return self._by_bytecode(output, lookup.reason, None)()
        return self._assemble(output, self._unshareable(output) or lookup, None)

    def _by_bytecode(
        self, output: "FrontendOutput", reason: Reason | None, pool: TaskPool | None
    ) -> "Finish":
        if obstacle := self._unshareable(output):
            return lambda: self._assemble(output, obstacle, reason)
        request, older = self._request_for(output), self._older(output)
        wait = self._pipeline.look_up(request, self._selection, self._call.timeout, pool, older)
        return lambda: self._assemble(output, wait(), reason)

    def _unshareable(self, output: "FrontendOutput") -> SlowPath | None:
        if output.link_flags:
            return SlowPath(Reason.FOREIGN_CALL, "it links files that are not in the key")
        return obstacle_to_sharing(self._selection)

    def _assemble(
        self, output: "FrontendOutput", way: Lookup | SlowPath, reason: Reason | None
    ) -> "KernelOutput":
        request = self._request_for(output)
        run_here = assembling(request, self._call.timeout, output.link_flags)
        try:
            if isinstance(way, SlowPath):
                served = self._pipeline.compile_unshared(request, self._selection, run_here, way)
            else:
                served = self._pipeline.complete(request, self._selection, way, run_here)
        except Failure as failure:
            raise self._stock_error(failure) from None
        return _as_compiled(output, served.cached.cubin.cubin), served.because(reason)

    def _as_the_worker_compiled(self, hit: Hit, reaches: list[Reach]) -> "KernelOutput":
        source = hit.cached.source
        assert source
        for index in source.reached:
            self._snapshots.freeze(reaches[index])
        for category, message in source.warnings:
            warnings.warn(message, _warning_class(category), stacklevel=2)
        findings = _findings(source.findings, self._names.real_paths)
        compiled = Compiled(hit.cached.cubin.cubin, source.symbols, None, findings)
        return compiled, Served(hit.cached, hit.outcome)

    def _run_frontend(self) -> "FrontendOutput":
        return self._frontend.run(self._bytecode_version())

    def _run_frontend_alone(self) -> "FrontendOutput":
        """No worker sees this kernel, so the server learns of a mistake in it only from us."""
        try:
            return self._run_frontend()
        except Exception as error:
            pass_on_interrupt(error)
            self._session.usage.count_failure(self._call.name, "source", self._assembly, error)
            raise

    def _request_for(self, output: "FrontendOutput") -> BytecodeRequest:
        return BytecodeRequest(self._assembly, output.bytecode, self._call.name)

    def _older(self, output: "FrontendOutput") -> BytecodeRequest | None:
        older = output.older_bytecode
        return BytecodeRequest(self._assembly, older, self._call.name) if older else None

    def _bytecode_version(self) -> str:
        given = _given_bytecode_version(self._call, self._patches)
        return given or _newest_bytecode_version(self._session, self._selection)

    def _stock_error(self, failure: Failure) -> Exception:
        from cukiln_compilers.cutile.adapter.frontend import write_crash_dump
        from cukiln_compilers.cutile.adapter.stock_errors import stock_error

        with _log.swallowing("the compile for a crash dump"):  # it fails as this one did
            write_crash_dump(self._call, self._assembly.mode, self._bytecode_version())
        own, server = self._selection.own, self._selection.server
        toolchain = server if isinstance(server, Toolchain) else _own_toolchain(self._session, own)
        version, paths = toolchain.assembler_version, self._names.real_paths
        return stock_error(failure, self._assembly, version, self._call.timeout, paths)


def _rounds_as_here(hit: Hit) -> bool:
    if not (hit.cached.source and hit.cached.source.library_calls):
        return True
    from cukiln_compilers.cutile.rounding import rounds_alike

    return rounds_alike(hit.cached.source.library_calls)


def _export_bytecode(
    session: Session,
    selector: Selector,
    call: KernelCall,
    mode: CodegenMode,
    wanted: Wanted,
    patches: list[str],
) -> "FrontendOutput":
    """Bytecode that the caller takes away keeps its real paths: it is not ours to share."""
    from cukiln_compilers.cutile.adapter.frontend import run_frontend

    if not (version := _given_bytecode_version(call, patches)):
        if own := session.toolchains.own(selector):
            version = _own_toolchain(session, own).bytecode_version
        else:
            version = _newest_bytecode_version(session, session.pipeline.select(selector))
    return run_frontend(call, mode, version, keep_ir=wanted.ir)


def _given_bytecode_version(call: KernelCall, patches: list[str]) -> str | None:
    return call.bytecode_version or patched_bytecode_version(patches, call.context.config.temp_dir)


def _newest_bytecode_version(session: Session, selection: Selection) -> str:
    """The one that cuda-tile would pick beside the chosen assembler."""
    _, own, server, _ = selection
    if isinstance(server, Toolchain) and (
        server.frontend == versions.frontend_version() or not own
    ):
        return versions.newest_up_to(server.bytecode_version)
    return _own_toolchain(session, own).bytecode_version


def _own_toolchain(session: Session, own: OwnCompiler | None) -> Toolchain:
    assert own
    try:
        return session.toolchains.of_this_machine(versions.frontend_version(), own)
    except Failure:
        # The compile will meet the same fault, and raise it as cuda-tile does.
        return versions.oldest_toolchain(own.identity)


def _as_compiled(output: "FrontendOutput", cubin: bytes | None = None) -> Compiled:
    return Compiled(cubin, output.symbols, output.stock_result, _findings(output.findings, {}))


def _findings(sent: Json, real_paths: dict[str, str]) -> list["Findings"]:
    if not sent:
        return []
    from cukiln_compilers.checks.report import Findings

    return [Findings.from_json(each, real_paths) for each in sent]


def _warning_class(name: str) -> type[Warning]:
    found = getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else UserWarning
