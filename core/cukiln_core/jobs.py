"""The names and messages by which servers and workers meet in Redis.

A farm runs two releases during an upgrade, so a new member of a message needs a default.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from cukiln_core.replies import Failure, frame
from cukiln_core.requests import Key
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json, from_members

# What reading a message of a release too far from this one may raise.
UNREADABLE = (LookupError, TypeError, ValueError)

TASK_NAME = "compile"
EVENTS_CHANNEL = "cukiln:events"
WORKERS_HASH = "cukiln:workers"
INSTALLS_HASH = "cukiln:installs"
VERSION_PATTERN = r"^[0-9][0-9A-Za-z.]{0,31}$"  # of a package to install
MAX_ATTEMPTS = 3


class Lease(NamedTuple):
    """A worker that has not been heard for this long is gone."""

    seconds: float = 10

    @property
    def heartbeat_seconds(self) -> float:
        return self.seconds / 10

    @property
    def redelivery_seconds(self) -> float:
        """After this a silent worker's job goes to another, at Docket's next sweep."""
        return self.seconds * 0.8


def entry_name(key: Key) -> str:
    return f"cukiln:entry:{key}"


def attempts_name(key: Key) -> str:
    return f"cukiln:attempts:{key}"


def awaited_name(key: Key) -> str:
    return f"cukiln:awaited:{key}"


def yielding_name(queue: str) -> str:
    return f"cukiln:yielding:{queue}"


def published_name(topic: str) -> str:
    return f"cukiln:{topic}"


class Heartbeat(NamedTuple):
    """Says that a worker is alive, and what it can do."""

    name: str
    slots: int
    toolchain: Toolchain
    missing_confinement: list[str]
    gpus: Sequence[str] = ()  # the target of each
    identities: Mapping[str, str] = {}  # of its compilers, by the fingerprint of their files
    is_ready: bool = True  # False while it can start no job
    more_toolchains: Sequence[Toolchain] = ()  # those that were added to it
    installs: bool = False  # whether it installs what a client asks for
    published: Sequence[str] = ()  # the topics of what it has published

    @property
    def toolchains(self) -> list[Toolchain]:
        return [self.toolchain, *self.more_toolchains]

    def to_bytes(self) -> bytes:
        first, *more = (toolchain.to_json() for toolchain in self.toolchains)
        return canonical_json(self._asdict() | {"toolchain": first, "more_toolchains": more})

    @classmethod
    def from_bytes(cls, sent: bytes) -> Self:
        members = json.loads(sent)
        first, *more = map(
            Toolchain.from_json, [members["toolchain"], *members.get("more_toolchains", ())]
        )
        members |= {"toolchain": first, "more_toolchains": tuple(more)}
        return from_members(cls, members | {"published": tuple(members.get("published", ()))})


class Install(NamedTuple):
    """A client's request that workers install its compiler."""

    stage: str
    identity: str
    packages: dict[str, str]  # versions by name

    @property
    def name(self) -> str:
        """Of all three, so that a wrong list of packages cannot block the right one."""
        return hashlib.sha256(canonical_json(self)).hexdigest()

    @property
    def failure_name(self) -> str:
        return f"cukiln:install-failure:{self.name}"


class JobEvent(NamedTuple):
    """A job is running, or has ended with an entry or a failure."""

    key: Key
    stage: str
    worker: str
    run: str | None  # names one run of a compiler; None when the job found its entry stored
    seconds: float
    failure: Failure | None = None
    entry: bytes = b""
    # How long the compiler itself has been seen to run. None from a worker of release 1.
    compiler_seconds: float | None = None
    database: int | None = None  # the queue's, since all of one Redis's share their channels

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
