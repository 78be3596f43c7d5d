"""What a client asks for. Each request holds all that decides its result, and is sent as JSON."""

from typing import Any, NamedTuple, Protocol, Self

from cukiln_core.mode import MODES, CodegenMode, mode_name
from cukiln_core.values import Json

# Beside a queued request: build it whatever is stored, keep nothing, and report under this key.
TRIAL_FIELD = "trial"
TARGET_PATTERN = r"^sm_[0-9]{2,3}[a-z]?$"
REAL_OR_VIRTUAL_TARGET_PATTERN = r"^(sm|compute)_[0-9]{2,3}[a-z]?$"


class Assembly(NamedTuple):
    """Which compiler makes the machine code, and what it is told."""

    compiler: str  # its identity
    target: str
    mode: CodegenMode
    memcheck: bool
    # The CPU that launches the output. Empty, and not in the key, if it is the compiler's own.
    host: str = ""

    def to_json(self) -> Json:
        # The member "assembler" is a part of every key, so it cannot take the field's name.
        members = {"assembler": self.compiler, "target": self.target, "mode": mode_name(self.mode)}
        return members | {"memcheck": self.memcheck} | ({"host": self.host} if self.host else {})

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
