"""What a client asks for. Each request holds all that decides its result, and is sent as JSON."""

import binascii
import re
from typing import Literal, NamedTuple, Self

from cukiln_core.mode import MODES, CodegenMode, Debug, debug_info_of, mode_name
from cukiln_core.values import Json

Route = Literal["source", "bytecode", "nvrtc"]
# Beside a queued request: build it whatever is stored, keep nothing, and report under this key.
TRIAL_FIELD = "trial"
TILE_IR_MAGIC = b"\x7fTileIR\x00"
TARGET_PATTERN = r"^sm_[0-9]{2,3}[a-z]?$"
NVRTC_TARGET_PATTERN = r"^(sm|compute)_[0-9]{2,3}[a-z]?$"
STANDARD_PATTERN = r"^c\+\+[0-9]{2}$"


class Assembly(NamedTuple):
    """Which compiler makes the machine code (the assembler, or NVRTC), and what it is told."""

    assembler: str
    target: str
    mode: CodegenMode
    memcheck: bool
    # The CPU that launches the cubin. Empty, and not in the key, if it is the assembler's own.
    host: str = ""

    @property
    def flags(self) -> list[str]:
        flags = ["--gpu-name", self.target, "--opt-level"]
        if isinstance(self.mode, Debug):
            flags += ["0", "--device-debug"]
        else:
            flags.append(str(self.mode.level))
            if self.mode.lineinfo:
                flags.append("--lineinfo")
        if self.memcheck:
            flags.append("--sanitize=memcheck")
        if self.host:
            flags.append(f"--host-arch={self.host}")
        return flags

    def to_json(self) -> Json:
        members = self._asdict() | {"mode": mode_name(self.mode)}
        if not self.host:
            del members["host"]
        return members

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        mode, host = MODES[sent["mode"]], sent.get("host", "")
        return cls(sent["assembler"], sent["target"], mode, sent["memcheck"], host)


class BytecodeRequest(NamedTuple):
    assembly: Assembly
    bytecode: bytes
    kernel: str  # a label for statistics

    @property
    def route(self) -> Route:
        return "bytecode"

    @property
    def flags(self) -> list[str]:
        return self.assembly.flags

    def to_json(self) -> Json:
        bytecode = binascii.b2a_base64(self.bytecode, newline=False).decode()
        return {**self.assembly.to_json(), "bytecode": bytecode, "kernel": self.kernel}

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(Assembly.from_json(sent), binascii.a2b_base64(sent["bytecode"]), sent["kernel"])


class SourceRequest(NamedTuple):
    """A cuTile Python kernel. The JSON parts hold tagged values; /openapi.json has their shapes."""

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
    def route(self) -> Route:
        return "source"

    @property
    def kernel(self) -> str:
        return str(self.functions[0]["name"])

    def second_stage(self, bytecode: bytes) -> BytecodeRequest:
        return BytecodeRequest(self.assembly, bytecode, self.kernel)

    def to_json(self) -> Json:
        return _flattened(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(Assembly.from_json(sent), *(sent[name] for name in cls._fields[1:]))


class NvrtcRequest(NamedTuple):
    """CUDA C++. Its assembly names NVRTC with the toolkit's headers; its target may be empty."""

    assembly: Assembly
    source: str
    std: str | None
    extra: list[str]
    headers: dict[str, str]  # by the name that includes them
    name_expressions: list[str]
    include_folders: list[str]  # in the order of search; they and `files` are one relative tree
    files: dict[str, str]  # one character for each byte
    nonce: str  # set when the output depends on the clock, so that no other request can match

    @property
    def route(self) -> Route:
        return "nvrtc"

    @property
    def kernel(self) -> str:
        named = re.search(r"__global__\s+void\s+(\w+)", self.source[:100_000])
        return named[1][:200] if named else ""

    @property
    def flags(self) -> list[str]:
        settings = {"--gpu-architecture": self.assembly.target, "--std": self.std}
        for_mode = {"none": [], "line": ["--generate-line-info"], "full": ["--device-debug"]}
        flags = [f"{flag}={value}" for flag, value in settings.items() if value]
        return flags + for_mode[debug_info_of(self.assembly.mode)] + self.extra

    def to_json(self) -> Json:
        return _flattened(self._asdict())

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(Assembly.from_json(sent), *(sent[name] for name in cls._fields[1:]))


# What gives machine code in one stage.
FinalRequest = BytecodeRequest | NvrtcRequest
Request = SourceRequest | FinalRequest
REQUEST_CLASSES: dict[Route, type[Request]] = {
    "source": SourceRequest,
    "bytecode": BytecodeRequest,
    "nvrtc": NvrtcRequest,
}


def _flattened(members: Json) -> Json:
    return members.pop("assembly").to_json() | members


def is_shared(request: Request) -> bool:
    return not getattr(request, "nonce", "")
