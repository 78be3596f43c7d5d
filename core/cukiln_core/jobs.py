"""The names and messages by which servers and workers meet in Redis."""

import json
from dataclasses import dataclass, field
from typing import Literal, Self

from cukiln_core.keys import Key
from cukiln_core.replies import Failure, frame
from cukiln_core.requests import Request, SourceRequest
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json

Stage = Literal["frontend", "assembler", "nvrtc"]

TASK_NAME = "compile"
EVENTS_CHANNEL = "cukiln:events"
WORKERS_HASH = "cukiln:workers"
ANNOUNCE_SECONDS = 1.0
# A worker that has not been heard for this long is gone, and its jobs go to another.
LEASE_SECONDS = 10


def entry_name(key: Key) -> str:
    return f"cukiln:entry:{key}"


def frontend_queue(frontend: str, python: str, checks_version: int | None = None) -> str:
    checks = f"-checks{checks_version}" if checks_version else ""
    return f"cukiln-frontend-{frontend}-py{python}{checks}"


def assembler_queue(assembler: str) -> str:
    return f"cukiln-assembler-{assembler}"


def nvrtc_queue(nvrtc: str) -> str:
    return f"cukiln-nvrtc-{nvrtc}"


def queue_for(request: Request) -> str:
    if isinstance(request, SourceRequest):
        return frontend_queue(
            request.frontend, request.python, request.checks and request.checks["version"]
        )
    identity = request.assembly.assembler
    return nvrtc_queue(identity) if request.route == "nvrtc" else assembler_queue(identity)


@dataclass(frozen=True)
class Announcement:
    """A worker's word that it is alive, and what it can do."""

    name: str
    slots: int
    toolchain: Toolchain
    missing_confinement: list[str]

    @property
    def queues(self) -> dict[str, Stage]:
        frontend = self.toolchain.frontend, self.toolchain.python
        queues: dict[str, Stage] = {
            frontend_queue(*frontend): "frontend",
            frontend_queue(*frontend, self.toolchain.checks_version): "frontend",
            assembler_queue(self.toolchain.assembler): "assembler",
        }
        if self.toolchain.nvrtc:
            queues[nvrtc_queue(self.toolchain.nvrtc)] = "nvrtc"
        return queues

    def to_bytes(self) -> bytes:
        return canonical_json(vars(self) | {"toolchain": self.toolchain._asdict()})

    @classmethod
    def from_bytes(cls, sent: bytes) -> Self:
        members = json.loads(sent)
        return cls(**members | {"toolchain": Toolchain(**members["toolchain"])})


@dataclass(frozen=True)
class JobEvent:
    """A job is running, or has ended with an entry or a failure."""

    key: Key
    stage: Stage
    worker: str
    run: str | None  # names one run of a compiler; None when the job found its entry stored
    seconds: float
    failure: Failure | None = None
    entry: bytes = field(default=b"", repr=False)

    @property
    def has_ended(self) -> bool:
        return bool(self.entry or self.failure)

    def to_bytes(self) -> bytes:
        members = vars(self) | {"failure": self.failure and self.failure.to_json()}
        del members["entry"]
        return frame(members, self.entry)

    @classmethod
    def from_bytes(cls, sent: bytes) -> Self:
        line, _, entry = sent.partition(b"\n")
        members = json.loads(line)
        failure = members["failure"] and Failure.from_json(members["failure"])
        return cls(**members | {"failure": failure, "entry": entry})
