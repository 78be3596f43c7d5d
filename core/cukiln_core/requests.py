"""What a client asks for. Each request holds all that decides its result, and is sent as JSON."""

from typing import Any, NamedTuple, Protocol, Self

from cukiln_core.mode import MODES, CodegenMode, Debug, mode_name
from cukiln_core.values import Json

# Beside a queued request: build it whatever is stored, keep nothing, and report under this key.
TRIAL_FIELD = "trial"
TARGET_PATTERN = r"^sm_[0-9]{2,3}[a-z]?$"
REAL_OR_VIRTUAL_TARGET_PATTERN = r"^(sm|compute)_[0-9]{2,3}[a-z]?$"


class Assembly(NamedTuple):
    """Which compiler makes the machine code, and what it is told."""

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


class Request(Protocol):
    """Each compiler has a NamedTuple of its own, whose first field is the assembly."""

    @property
    def assembly(self) -> Assembly: ...

    @property
    def route(self) -> str: ...

    @property
    def kernel(self) -> str:
        """A label for statistics."""

    def to_json(self) -> Json: ...

    @classmethod
    def from_json(cls, sent: Json) -> Self: ...


class FinalRequest(Request, Protocol):
    """One that gives machine code, with no stage after it."""

    @property
    def flags(self) -> list[str]: ...


def flat_json(fields: dict[str, Any]) -> Json:
    """A request's fields, with those of its assembly beside them."""
    return fields.pop("assembly").to_json() | fields


def is_shared(request: Request) -> bool:
    """A request has a nonce if its output must never be used again."""
    return not getattr(request, "nonce", "")
