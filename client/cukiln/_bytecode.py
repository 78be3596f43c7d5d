"""Assembles ready-made Tile IR, for `Client.compile_tileir` and for the drop-in."""

from cukiln._attempt import Attempt, Served
from cukiln._session import Session, assembling, following_the_farm
from cukiln._toolchains import Wish
from cukiln_core.mode import CodegenMode
from cukiln_core.requests import Assembly, BytecodeRequest


class BytecodeCompile:
    def __init__(
        self, session: Session, bytecode: bytes, target: str, mode: CodegenMode, memcheck: bool
    ) -> None:
        self._session = session
        self._bytecode = bytecode
        self._settings = target, mode, memcheck
        self.attempt: Attempt
        self.assembly: Assembly

    def run(self) -> Served:
        """Raises the assembler's Failure."""
        served = following_the_farm(self._attempt, self._attempt)
        return self.attempt.conclude(served)

    def _attempt(self) -> Served:
        self.attempt = self._session.attempt(Wish())
        self.assembly = Assembly(self.attempt.compiler_identity(), *self._settings)
        request = BytecodeRequest(self.assembly, self._bytecode, kernel="")
        return self.attempt.finish(request, assembling(request, timeout=None))
