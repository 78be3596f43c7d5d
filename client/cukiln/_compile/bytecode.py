"""Assembles ready-made Tile IR: for `Client.compile_tileir`, the drop-in and other releases."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cukiln._compile.pipeline import RunHere, following_the_server
from cukiln._compile.selection import Selection, Selector
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import Toolchain, version_numbers

if TYPE_CHECKING:
    from cukiln_compilers.processes import Assembled, IsCancelled


def compile_bytecode(
    session: Session,
    bytecode: bytes,
    wanted: Assembly,
    toolkit: Toolkit | None = None,
    kernel: str = "",
    timeout: float | None = None,
) -> Served:
    """`wanted` names no assembler yet. Raises the assembler's Failure."""
    pipeline, selector = session.pipeline, Selector(ASSEMBLER, toolkit=toolkit)
    session.working_set.recognize(kernel, wanted.target, wanted.mode)

    def request_for(selection: Selection) -> BytecodeRequest:
        assembly = selection.assembly(wanted.target, wanted.mode, wanted.memcheck)
        return BytecodeRequest(assembly, bytecode, kernel)

    def serve(only_own: bool) -> Served:
        request = request_for(selection := pipeline.select(selector, only_own))
        return pipeline.serve(request, selection, assembling(request, timeout), timeout)

    if hit := pipeline.from_bundles(selector, lambda selection: [request_for(selection)]):
        return Served(hit.cached, hit.outcome)
    return following_the_server(serve)


def substitute_assembler(session: Session) -> Toolchain | None:
    """The toolchain that CUKILN_ASSEMBLER=server puts in the place of this machine's."""
    if ASSEMBLER.stage not in session.pipeline.stages_from_server:
        return None
    said = session.toolchains.without_own(Selector(ASSEMBLER), session.faults.strict)
    return said if isinstance(said, Toolchain) else None


def is_too_new(bytecode: bytes, toolchain: Toolchain | None) -> bool:
    return bool(toolchain and [*bytecode[8:10]] > version_numbers(toolchain.bytecode_version))


def assembler_version(session: Session) -> str | None:
    server = session.pipeline.select(Selector(ASSEMBLER)).server
    return server.assembler_version if isinstance(server, Toolchain) else None


def assembling(
    request: BytecodeRequest, timeout: float | None, link_flags: Sequence[str] = ()
) -> RunHere:
    def run(toolkit: Toolkit, is_cancelled: "IsCancelled | None") -> "Assembled":
        from cukiln_compilers.tileiras.assemble import assemble

        flags = [*request.flags, *link_flags]
        return assemble(toolkit, request.bytecode, flags, timeout, is_cancelled=is_cancelled)

    return run
