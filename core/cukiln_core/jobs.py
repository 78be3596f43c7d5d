"""The names and messages by which servers and workers meet in Redis.

A farm runs two releases during an upgrade, so a new member of a message needs a default.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self, get_args

from cukiln_core.keys import Key
from cukiln_core.replies import Failure, frame
from cukiln_core.requests import Request, Route, SourceRequest
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json, from_members

Stage = Literal["frontend", "assembler", "nvrtc"]
STAGES: tuple[Stage, ...] = get_args(Stage)
ROUTES: dict[Stage, Route] = {"frontend": "source", "assembler": "bytecode", "nvrtc": "nvrtc"}

# What reading a message of a release too far from this one may raise.
UNREADABLE = (LookupError, TypeError, ValueError)

TASK_NAME = "compile"
EVENTS_CHANNEL = "cukiln:events"
WORKERS_HASH = "cukiln:workers"
ANNOUNCE_SECONDS = 1.0
# A worker that has not been heard for this long is gone.
LEASE_SECONDS = 10
# A job whose worker is silent for this long goes to another, at Docket's next sweep: 2.5 s at most.
REDELIVERY_SECONDS = 8
MOST_ATTEMPTS = 3


def entry_name(key: Key) -> str:
    return f"cukiln:entry:{key}"


def attempts_name(key: Key) -> str:
    return f"cukiln:attempts:{key}"


def toolkit_includes_name(nvrtc: str) -> str:
    return f"cukiln:toolkit-includes:{nvrtc}"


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


class Announcement(NamedTuple):
    """A worker's word that it is alive, and what it can do."""

    name: str
    slots: int
    toolchain: Toolchain
    missing_confinement: list[str]
    gpus: Sequence[str] = ()  # the target of each
    identities: Mapping[str, str] = {}  # of its compilers, by the stamp of their files
    is_ready: bool = True  # False while it can start no job

    @property
    def queues(self) -> dict[str, Stage]:
        queues: dict[str, Stage] = {assembler_queue(self.toolchain.assembler): "assembler"}
        if self.toolchain.frontend:  # empty when the worker may not run source
            frontend = self.toolchain.frontend, self.toolchain.python
            queues[frontend_queue(*frontend)] = "frontend"
            queues[frontend_queue(*frontend, self.toolchain.checks_version)] = "frontend"
        if self.toolchain.nvrtc:
            queues[nvrtc_queue(self.toolchain.nvrtc)] = "nvrtc"
        return queues

    def to_bytes(self) -> bytes:
        return canonical_json(self._asdict() | {"toolchain": self.toolchain._asdict()})

    @classmethod
    def from_bytes(cls, sent: bytes) -> Self:
        members = json.loads(sent)
        toolchain = from_members(Toolchain, members["toolchain"])
        return from_members(cls, members | {"toolchain": toolchain})


class JobEvent(NamedTuple):
    """A job is running, or has ended with an entry or a failure."""

    key: Key
    stage: Stage
    worker: str
    run: str | None  # names one run of a compiler; None when the job found its entry stored
    seconds: float
    failure: Failure | None = None
    entry: bytes = b""
    # How long the compiler itself has been seen to run. None from a worker of release 1.
    compiler_seconds: float | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.entry or self.failure)

    def to_bytes(self) -> bytes:
        members = self._asdict() | {"failure": self.failure and self.failure.to_json()}
        del members["entry"]
        return frame(members, self.entry)

    @classmethod
    def from_bytes(cls, sent: bytes) -> Self:
        line, _, entry = sent.partition(b"\n")
        members = json.loads(line)
        failure = members["failure"] and Failure.from_json(members["failure"])
        return from_members(cls, members | {"failure": failure, "entry": entry})
