"""A request to compile a cuTile Python kernel from its source."""

from typing import NamedTuple, Self

from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.requests import Assembly, flat_json, from_flat_json
from cukiln_core.values import Json


class SourceRequest(NamedTuple):
    """The JSON parts hold tagged values; /openapi.json has their shapes."""

    assembly: Assembly
    frontend: str  # the cuda-tile version
    python: str  # the worker's minor version, whose parser reads the text
    bytecode_version: str
    switches: list[str]  # variables that change what the frontend emits, and are on
    hints: Json
    annotations: Json
    signatures: Json  # each with its calling convention and symbol
    functions: Json  # the kernel first, then all that it can reach
    enums: Json
    locations: Json  # None without line info, unless the report of checks needs them
    checks: Json  # the policy and the ladder's version; None for an unchecked kernel

    @property
    def route(self) -> str:
        return "source"

    @property
    def kernel(self) -> str:
        return str(self.functions[0]["name"])

    def second_stage(self, bytecode: bytes) -> BytecodeRequest:
        return BytecodeRequest(self.assembly, bytecode, self.kernel)

    def to_json(self) -> Json:
        return flat_json(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return from_flat_json(cls, sent)
