"""The reply to a compile request: lines of JSON, sent as things happen.

{"state": "queued"}                       at least every two seconds: a State
{"outcome": "compiled", "size": 5120}     the end, followed by that many bytes of entries
{"failure": {"kind": ..., ...}}           or this end instead
{"lease": "9f3c..."}                      or this: the client is to compile it, and upload the entry

An outcome may come with `"warning": [reason, detail]`, for a fault that the server worked around.

The reply to a prefetch has the same form:

{"tuning": {KEY: record, ...}}            first
{"results": [[KEY, 5120], ...]}           any number, each followed by those results' entries
{"has_more": false}                       the end; true if the limit on bytes left some out
"""

import re
from collections.abc import Mapping
from typing import Literal, get_args

from cukiln_core.values import Json, canonical_json

Outcome = Literal["compiled", "joined", "hit", "local_hit", "fallback"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
HITS: tuple[Outcome, ...] = ("hit", "local_hit")
State = Literal["queued", "running"]
# Says when a client that asks for a compile offers to make it itself.
LeaseWanted = Literal["if_no_worker", "always"]

# In the reply to a verification, this starts each finding that is no difference.
REPAIRED = "repaired: "
_ERROR, _WARNING = r"(?i)(error|exception|fatal)\b", r"(?i)warning( #[\w-]+)? ?:"


class Failure(Exception):
    """A stage gave no result. Never believed: a broken install fails as a bad kernel does.

    `kind` is the stage's name; "timeout" when the waiter's own limit on the compiler's time has
    passed; or "unavailable" when no worker took the job.
    """

    def __init__(self, kind: str, log: str, exit_code: int | None = None) -> None:
        super().__init__(kind, log, exit_code)
        self.kind = kind
        self.log = log
        self.exit_code = exit_code

    @property
    def first_line(self) -> str:
        return self.log.strip().partition("\n")[0]

    @property
    def headline(self) -> str:
        """Gives the first line that tells of an error, since warnings may come before it."""
        lines = [*filter(None, map(str.strip, self.log.splitlines()))] or [self.kind]
        errors = (
            line for line in lines if re.search(_ERROR, line) and not re.search(_WARNING, line)
        )
        found = next(errors, lines[0])
        # Triton's begins with a place in the source, and ends with the cause.
        has_cause = found.endswith(":") and lines[-1] not in (found, "^")
        return f"{found} {lines[-1]}" if has_cause else found

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return (
            error if isinstance(error, cls) else cls("program", f"{type(error).__name__}: {error}")
        )

    def to_json(self) -> Json:
        return {"kind": self.kind, "log": self.log, "exit_code": self.exit_code}

    @classmethod
    def from_json(cls, sent: Json) -> "Failure":
        return cls(sent["kind"], sent["log"], sent["exit_code"])


def hit_rate(outcomes: Mapping[Outcome, int]) -> float | None:
    requests = sum(outcomes.values())
    return sum(outcomes[outcome] for outcome in HITS) / requests if requests else None


def frame(members: Json, payload: bytes = b"") -> bytes:
    """Gives one line of JSON, and the bytes that go with it."""
    return canonical_json(members) + b"\n" + payload
