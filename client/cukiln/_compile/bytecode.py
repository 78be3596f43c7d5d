"""Assembles ready-made Tile IR, for `Client.compile_tileir` and for the drop-in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cukiln._compile.pipeline import RunHere, following_the_farm
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._compile.toolchains import Selector
from cukiln_core.mode import CodegenMode
from cukiln_core.requests import BytecodeRequest
from cukiln_core.toolchains import Toolchain
from cukiln_worker.compilers.toolkit import Toolkit

if TYPE_CHECKING:
    from cukiln_worker.compilers.processes import IsCancelled
    from cukiln_worker.compilers.tileiras import Assembled


def compile_bytecode(
    session: Session, bytecode: bytes, target: str, mode: CodegenMode, memcheck: bool
) -> Served:
    """Raises the assembler's Failure."""

    def serve() -> Served:
        selection = session.pipeline.select(Selector())
        request = BytecodeRequest(selection.assembly(target, mode, memcheck), bytecode, kernel="")
        return session.pipeline.serve(request, selection, assembling(request, timeout=None))

    return following_the_farm(serve, serve)


def assembler_version(session: Session) -> str | None:
    farm = session.pipeline.select(Selector()).farm
    return farm.assembler_version if isinstance(farm, Toolchain) else None


def assembling(
    request: BytecodeRequest, timeout: float | None, link_flags: Sequence[str] = ()
) -> RunHere:
    def run(toolkit: Toolkit, is_cancelled: "IsCancelled | None") -> "Assembled":
        from cukiln_worker.compilers.tileiras import assemble

        flags = [*request.flags, *link_flags]
        return assemble(toolkit, request.bytecode, flags, timeout, is_cancelled=is_cancelled)

    return run
