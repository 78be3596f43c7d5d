"""A request to assemble Tile IR bytecode."""

import binascii
from typing import NamedTuple, Self

from cukiln_core.mode import Debug
from cukiln_core.requests import Assembly
from cukiln_core.values import Json

TILE_IR_MAGIC = b"\x7fTileIR\x00"


def flags_of(assembly: Assembly) -> list[str]:
    """Gives the arguments that tell tileiras the target, the mode and the host."""
    flags = ["--gpu-name", assembly.target, "--opt-level"]
    if isinstance(assembly.mode, Debug):
        flags += ["0", "--device-debug"]
    else:
        flags.append(str(assembly.mode.level))
        if assembly.mode.lineinfo:
            flags.append("--lineinfo")
    if assembly.memcheck:
        flags.append("--sanitize=memcheck")
    if assembly.host:
        flags.append(f"--host-arch={assembly.host}")
    return flags


class BytecodeRequest(NamedTuple):
    assembly: Assembly
    bytecode: bytes
    kernel: str  # a label for statistics

    @property
    def route(self) -> str:
        return "bytecode"

    @property
    def flags(self) -> list[str]:
        return flags_of(self.assembly)

    def to_json(self) -> Json:
        bytecode = binascii.b2a_base64(self.bytecode, newline=False).decode()
        return {**self.assembly.to_json(), "bytecode": bytecode, "kernel": self.kernel}

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(Assembly.from_json(sent), binascii.a2b_base64(sent["bytecode"]), sent["kernel"])
