"""Assembles ready-made Tile IR, for `Client.compile_tileir` and for the drop-in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cukiln._compile.pipeline import RunHere, following_the_server
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._compile.toolchains import Selector
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.mode import CodegenMode
from cukiln_core.toolchains import Toolchain

if TYPE_CHECKING:
    from cukiln_compilers.processes import Assembled, IsCancelled


def compile_bytecode(
    session: Session, bytecode: bytes, target: str, mode: CodegenMode, memcheck: bool
) -> Served:
    """Raises the assembler's Failure."""

    def serve() -> Served:
        selection = session.pipeline.select(Selector(ASSEMBLER))
        request = BytecodeRequest(selection.assembly(target, mode, memcheck), bytecode, kernel="")
        return session.pipeline.serve(request, selection, assembling(request, timeout=None))

    return following_the_server(serve)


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
