"""Assembles ready-made Tile IR: for `Client.compile_tileir`, the drop-in, and any frontend."""

from cukiln_compilers.framework import Compilation, IsCancelled, Made, Selection, Selector
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.requests import Assembly, Label
from cukiln_core.toolchains import Toolchain, version_numbers

SELECTOR = Selector(ASSEMBLER)


class BytecodeCompilation(Compilation):
    def __init__(
        self,
        bytecode: bytes,
        wanted: Assembly,
        toolkit: Toolkit | None = None,
        kernel: str = "",
        timeout: float | None = None,
    ) -> None:
        """`wanted` names no assembler yet."""
        self._bytecode, self._wanted, self.timeout = bytecode, wanted, timeout
        self.selector = SELECTOR._replace(toolkit=toolkit)
        self.label = Label(kernel, wanted.target, wanted.mode)

    def request(self, selection: Selection) -> BytecodeRequest:
        assembly = selection.assembly(self._wanted.target, self._wanted.mode, self._wanted.memcheck)
        return BytecodeRequest(assembly, self._bytecode, self.label.kernel)

    def run(
        self, toolkit: Toolkit, request: BytecodeRequest, is_cancelled: IsCancelled | None
    ) -> Made:
        from cukiln_compilers.tileiras.assemble import assemble

        given = request.bytecode, request.flags, self.timeout
        return assemble(toolkit, *given, is_cancelled=is_cancelled).made


def is_too_new(bytecode: bytes, toolchain: Toolchain | None) -> bool:
    return bool(toolchain and [*bytecode[8:10]] > version_numbers(toolchain.bytecode_version))
