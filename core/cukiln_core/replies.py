"""The reply to a compile request: lines of JSON, sent as things happen.

{"state": "queued"}                       at least every two seconds: a State
{"outcome": "compiled", "size": 5120}     the end, followed by that many bytes of answer
{"failure": {"kind": ..., ...}}           or this end instead

An outcome may come with `"warning": [reason, detail]`, for a fault that the server worked around.
"""

from collections.abc import Mapping
from typing import Literal, get_args

from cukiln_core.values import Json, canonical_json

Outcome = Literal["compiled", "joined", "hit", "local_hit", "fallback"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
HITS: tuple[Outcome, ...] = ("hit", "local_hit")
State = Literal["queued", "running"]
FailureKind = Literal[
    "frontend",  # the frontend gave no bytecode
    "assembler",  # the assembler gave no cubin
    "nvrtc",  # NVRTC gave no output
    "timeout",  # the waiter's own limit on assembler time has passed
    "unavailable",  # no worker took the job
]


class Failure(Exception):
    """A stage gave no result. Never believed: a broken install fails as a bad kernel does."""

    def __init__(self, kind: FailureKind, log: str, exit_code: int | None = None) -> None:
        super().__init__(kind, log, exit_code)
        self.kind = kind
        self.log = log
        self.exit_code = exit_code

    @property
    def first_line(self) -> str:
        return self.log.strip().partition("\n")[0]

    def to_json(self) -> Json:
        return {"kind": self.kind, "log": self.log, "exit_code": self.exit_code}

    @classmethod
    def from_json(cls, sent: Json) -> "Failure":
        return cls(sent["kind"], sent["log"], sent["exit_code"])


def hit_rate(outcomes: Mapping[Outcome, int]) -> float | None:
    requests = sum(outcomes.values())
    return sum(outcomes[outcome] for outcome in HITS) / requests if requests else None


def frame(members: Json, payload: bytes = b"") -> bytes:
    """One line of JSON, and the bytes that go with it."""
    return canonical_json(members) + b"\n" + payload
