"""One cuTile Python compile: by its source if that can be captured, and else by its bytecode."""

import builtins
import contextlib
import warnings
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING

from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.adapter import versions
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.capture import capture, with_project_names
from cukiln_compilers.cutile.adapter.entry_points import Compiled, Wanted
from cukiln_compilers.cutile.adapter.patches import patched_bytecode_version
from cukiln_compilers.cutile.adapter.snapshot import Reach, Snapshots
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.framework import (
    Cache,
    Compilation,
    IsCancelled,
    Made,
    OwnCompiler,
    Selection,
    Selector,
    Served,
)
from cukiln_compilers.options import MODE_VARIABLES
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_core import log
from cukiln_core.entries import CachedResult
from cukiln_core.errors import CannotCache, Fault
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly, Label, Request, key_of
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln_compilers.checks.report import Findings
    from cukiln_compilers.cutile.adapter.frontend import FrontendOutput

_MODE_VARIABLES = (*MODE_VARIABLES, "EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD")


def kernel_selector() -> Selector:
    return Selector(ASSEMBLER, versions.frontend_version(), mode_variables=_MODE_VARIABLES)


class KernelCompilation(Compilation):
    """One compile of a kernel.

    However many tries follow, the frontend runs the kernel once for each bytecode version.
    """

    def __init__(
        self,
        cache: Cache,
        call: KernelCall,
        assembly: Assembly,
        wanted: Wanted,
        patches: list[str],
        is_early: bool,
    ) -> None:
        """`assembly` names no assembler yet. If it `is_early`, the program runs on meanwhile."""
        self._cache, self._call, self._assembly = cache, call, assembly
        self._wanted, self._patches, self._is_early = wanted, patches, is_early
        self.selector, self.timeout = kernel_selector(), call.timeout
        self.label = Label(call.name, assembly.target, assembly.mode)
        self._names, self._snapshots = cache.file_names(), Snapshots(cache.memo)
        self._early: tuple[SourceRequest, Toolchain] | None = None
        self._reaches: list[Reach] | None = None  # once the source has been captured
        self._outputs: dict[str, FrontendOutput] = {}  # by bytecode version
        self._has_run_frontend = False  # in the latest try. The server may still win a race
        # These are of the latest try that has run the frontend.
        self._selection: Selection
        self._output: FrontendOutput

    @property
    def early_request(self) -> SourceRequest | None:
        return self._early[0] if self._early else None

    def source_request(self, selection: Selection) -> SourceRequest | None:
        call, server, self._has_run_frontend = self._call, selection.server, False
        if self._wanted != Wanted() or call.wants_dumps:
            raise CannotCache(CutileReason.WANTS_DUMPS, "a worker gives only the cubin")
        if self._patches:
            raise CannotCache(CutileReason.PATCHED_FRONTEND, ", ".join(self._patches))
        if isinstance(server, Fault):
            return None
        has_our_checks = not call.policy or server.checks_version == CHECKS_VERSION
        if server.frontend != self.selector.frontend or not has_our_checks:
            raise CannotCache(CutileReason.OTHER_FRONTEND, f"cuda-tile {self.selector.frontend}")
        if self._outdated_request():
            raise CannotCache(CutileReason.UNSENDABLE_VALUE, "it has changed since the first try")
        assembly = self._assembly_for(selection)
        request, self._reaches = capture(call, assembly, server, self._names, self._snapshots)
        self._early = (request, server) if self._is_early else None
        return request

    def request(self, selection: Selection) -> BytecodeRequest:
        request = self.uncached_request(selection)
        if self._output.link_flags:
            raise CannotCache(CutileReason.FOREIGN_CALL, "it links files that are not in the key")
        return request

    def uncached_request(self, selection: Selection) -> BytecodeRequest:
        """Runs the frontend here, which raises what cuda-tile raises for a mistake."""
        assembly, version = self._assembly_for(selection), self._bytecode_version(selection)
        try:
            self._output = self._outputs.get(version) or self._run_frontend(version)
        except Exception as error:
            log.pass_on_interrupt(error)
            if selection.is_bundled:  # the kernel may need a newer version than the bundle's
                raise CannotCache(CutileReason.OTHER_FRONTEND, repr(error)) from error
            raise
        self._outputs[version] = self._output
        self._selection, self._has_run_frontend = selection, True
        return BytecodeRequest(assembly, self._output.bytecode, self._call.name)

    def project_request(self, request: Request) -> Request | None:
        if isinstance(request, SourceRequest):
            return with_project_names(request, self._names)
        bytecode = self._output.project_bytecode
        return BytecodeRequest(request.assembly, bytecode, request.kernel) if bytecode else None

    def objection_to(self, cached: CachedResult) -> StrEnum | None:
        if not (calls := cached.intermediate and cached.intermediate.details.get("library_calls")):
            return None
        from cukiln_compilers.cutile.rounding import rounds_alike

        return None if rounds_alike(calls) else CutileReason.OTHER_ROUNDING

    def run(
        self, toolkit: Toolkit, request: BytecodeRequest, is_cancelled: IsCancelled | None
    ) -> Made:
        from cukiln_compilers.tileiras.assemble import assemble

        given = request.bytecode, [*request.flags, *self._output.link_flags], self.timeout
        return assemble(toolkit, *given, is_cancelled=is_cancelled).made

    def own_toolchain(self, own: OwnCompiler) -> Toolchain:
        """Raises Failure if the assembler does not work."""
        topic = "own", self.selector.frontend, own.identity
        if not own.toolkit.picker and (known := self._cache.memo.metadata(*topic)):
            return Toolchain.from_json(known)
        from cukiln_compilers.cutile.adapter.probing import describe_toolchain

        toolchain = describe_toolchain(own.toolkit, own.identity)
        if not own.toolkit.picker:
            self._cache.memo.set_metadata(toolchain.to_json(), *topic)
            self._cache.memo.flush()  # this process may never close, and others need it now
        return toolchain

    def result(self, serve: Callable[[Compilation], Served]) -> tuple[Compiled, Served]:
        """Has it served, and leaves the program as cuda-tile's own frontend would have."""
        try:
            served = serve(self)
        except Failure as failure:
            raise self._stock_error(failure) from None
        cubin = served.outputs["cubin"]
        if self._has_run_frontend or not served.cached.intermediate:
            return _as_compiled(self._output, cubin), served
        said = served.cached.intermediate.details
        assert self._reaches is not None
        for index in said["reached"]:
            self._snapshots.freeze(self._reaches[index])
        for category, message in said["warnings"]:
            warnings.warn(message, _warning_class(category), stacklevel=2)
        findings = _findings(said["findings"], self._names.real_paths)
        return Compiled(cubin, said["symbols"], None, findings), served

    def exported_bytecode(self) -> Compiled:
        """Runs the frontend alone, for a caller that wants the bytecode.

        Bytecode that the caller takes away keeps its real paths: it is not ours to share.
        """
        from cukiln_compilers.cutile.adapter.frontend import run_frontend

        if not (version := self._given_bytecode_version()):
            if own := self._cache.own(self.selector):
                version = self._own_or_oldest_toolchain(own).bytecode_version
            else:
                version = self._bytecode_version(self._cache.select(self.selector))
        mode, keeps_ir = self._assembly.mode, self._wanted.ir
        return _as_compiled(run_frontend(self._call, mode, version, keep_ir=keeps_ir))

    def _assembly_for(self, selection: Selection) -> Assembly:
        return selection.assembly(self.label.target, self.label.mode, self._assembly.memcheck)

    def _run_frontend(self, version: str) -> "FrontendOutput":
        if request := self._outdated_request():
            from cukiln_compilers.cutile.adapter.rebuild import compile_source

            return compile_source(request._replace(bytecode_version=version))[0]
        from cukiln_compilers.cutile.adapter.frontend import run_frontend

        mode, keeps_ir = self._assembly.mode, self._wanted.ir
        return run_frontend(self._call, mode, version, self._names, self._snapshots, keeps_ir)

    def _outdated_request(self) -> SourceRequest | None:
        """Gives the request that was made early, if the program has since changed what it reads.

        A later config's factory may do so, or the generator that `compile_many` was given. Only
        that request then holds the kernel that was asked for.
        """
        if not self._early:
            return None
        request, toolchain = self._early
        with contextlib.suppress(CannotCache):
            now, _ = capture(self._call, request.assembly, toolchain, self._names, self._snapshots)
            if key_of(now) == key_of(request):
                return None
        return request

    def _given_bytecode_version(self) -> str | None:
        folder = self._call.context.config.temp_dir
        return self._call.bytecode_version or patched_bytecode_version(self._patches, folder)

    def _bytecode_version(self, selection: Selection) -> str:
        """Gives the one that cuda-tile would pick beside the chosen assembler."""
        own, server = selection.own, selection.server
        if given := self._given_bytecode_version():
            return given
        if isinstance(server, Toolchain) and (server.frontend == self.selector.frontend or not own):
            return versions.newest_up_to(server.bytecode_version)
        return self._own_or_oldest_toolchain(own).bytecode_version

    def _own_or_oldest_toolchain(self, own: OwnCompiler | None) -> Toolchain:
        assert own
        try:
            return self.own_toolchain(own)
        except Failure:  # the compile will meet the same fault, and raise it as cuda-tile does
            return versions.oldest_toolchain(own.identity)

    def _stock_error(self, failure: Failure) -> Exception:
        from cukiln_compilers.cutile.adapter.frontend import write_crash_dump
        from cukiln_compilers.cutile.adapter.stock_errors import stock_error

        selection, server = self._selection, self._selection.server
        with log.swallowing("the compile for a crash dump"):  # it fails as this one did
            write_crash_dump(self._call, self._assembly.mode, self._bytecode_version(selection))
        if isinstance(server, Fault):
            server = self._own_or_oldest_toolchain(selection.own)
        version, paths = server.assembler_version, self._names.real_paths
        return stock_error(failure, self._assembly, version, self.timeout, paths)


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
