"""A request and its key. A request holds all that decides its result, and is sent as JSON.

Its key is a SHA-256 over a list of named parts, each prefixed with its length. Every field is a
part unless it is listed as harmless, so a new field counts without anyone having to remember it.
"""

import hashlib
from typing import Any, NamedTuple, NewType, Protocol, Self, TypeVar

from cukiln_core.mode import MODES, CodegenMode, mode_name
from cukiln_core.values import Json, canonical_json, from_members

Key = NewType("Key", str)
IntermediateKey = NewType("IntermediateKey", Key)
FinalKey = NewType("FinalKey", Key)  # that of a request with no stage after it
KEY_PATTERN = "[0-9a-f]{64}"  # a SHA-256, as a compiler's identity is too

# Stored requests must keep their keys. So another version has to travel in the request, and a new
# field must stay out of the key while it has its default.
KEY_VERSION = 1
HARMLESS_FIELDS = frozenset({"kernel", "kernel_facts"})

# A queued request with this member is built whatever is stored, and is not kept. Its events go
# under the key that the member gives.
TRIAL_FIELD = "trial"
KEY_START_PATTERN = "[0-9a-f]{8,64}"
TARGET_PATTERN = r"^sm_[0-9]{2,3}[a-z]?$"
REAL_OR_VIRTUAL_TARGET_PATTERN = r"^(sm|compute)_[0-9]{2,3}[a-z]?$"

_Fields = TypeVar("_Fields", bound=tuple[Any, ...])


class Assembly(NamedTuple):
    """Says which compiler makes the machine code, and what it is told."""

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


class Label(NamedTuple):
    """Names a compile. The first one of a program tells the server what to prefetch."""

    kernel: str
    target: str
    mode: CodegenMode


class Request(Protocol):
    """All that decides a stage's output.

    Each compiler has a NamedTuple of its own, whose first field is the assembly.
    """

    @property
    def assembly(self) -> Assembly: ...

    @property
    def route(self) -> str: ...

    @property
    def kernel(self) -> str:
        """Names the kernel for statistics. A field of this name is not in the key."""

    def to_json(self) -> Json: ...

    @classmethod
    def from_json(cls, sent: Json) -> Self: ...


class FinalRequest(Request, Protocol):
    """One that gives machine code, with no stage after it."""

    @property
    def flags(self) -> list[str]:
        """Lists the compiler's flags for people to read. Its entry must repeat them."""


def flat_json(fields: dict[str, Any]) -> Json:
    """Gives a request's JSON from its `_asdict()`, with the assembly's members at the top level."""
    return fields.pop("assembly").to_json() | fields


def from_flat_json(request_type: type[_Fields], sent: Json) -> _Fields:
    """Undoes `flat_json`. A field that `sent` lacks takes its default."""
    return from_members(request_type, sent | {"assembly": Assembly.from_json(sent)})


def is_shared(request: Request) -> bool:
    """Says whether a request's entry may be stored.

    A request has a nonce if its output must never be used again.
    """
    return not getattr(request, "nonce", "")


def key_parts(request: Request) -> list[tuple[str, bytes]]:
    sent = {"key_version": KEY_VERSION, "route": request.route, **request.to_json()}
    return [(name, canonical_json(sent[name])) for name in sorted(sent.keys() - HARMLESS_FIELDS)]


def final_key(request: FinalRequest) -> FinalKey:
    return FinalKey(key_of(request))


def key_of(request: Request) -> Key:
    digest = hashlib.sha256()
    for name, content in key_parts(request):
        for piece in (name.encode(), content):
            digest.update(len(piece).to_bytes(8, "big"))
            digest.update(piece)
    return Key(digest.hexdigest())


def digest_of_key(key: str) -> str:
    """Names a key to those who have it, and tells it to nobody else."""
    return hashlib.sha256(key.encode()).hexdigest()
