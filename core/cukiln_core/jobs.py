"""The names and messages by which servers and workers meet in Redis.

The names of queues, events and installs hold the protocol's version, so work never passes between
two versions. All workers share one hash, so that a server can name those that it cannot use.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from cukiln_core.protocol import PROTOCOL
from cukiln_core.replies import Failure, frame
from cukiln_core.requests import Key
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json

# What reading a malformed message, or one of another protocol, may raise.
UNREADABLE = (LookupError, TypeError, ValueError)

TASK_NAME = "compile"
ANY_EVENTS = "cukiln:events*"  # the channels of every protocol, as a pattern for Redis
OUR_EVENTS = f"cukiln:events:v{PROTOCOL}:"  # how those of this protocol begin
WORKERS_HASH = "cukiln:workers"
INSTALLS_HASH = f"cukiln:installs:v{PROTOCOL}"
VERSION_PATTERN = r"^[0-9][0-9A-Za-z.]{0,31}$"  # of a package to install
MAX_ATTEMPTS = 3


class Lease(NamedTuple):
    """How long a worker may be silent before it counts as gone. A client's lease is another."""

    seconds: float = 10

    @property
    def heartbeat_seconds(self) -> float:
        return self.seconds / 10

    @property
    def redelivery_seconds(self) -> float:
        """Gives the silence after which a worker's job goes to another, at Docket's next sweep."""
        return self.seconds * 0.8


def events_channel(database: int) -> str:
    """Names the queue's database too, since all the databases of a Redis share their channels."""
    return f"{OUR_EVENTS}{database}"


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
    toolchains: list[Toolchain]  # its own, and then those that were added to it
    missing_confinement: Sequence[str]
    gpus: Sequence[str]  # the target of each
    identities: Mapping[str, str]  # of its compilers, by the fingerprint of their files
    is_ready: bool  # False while it can start no job
    installs: bool  # whether it installs what a client asks for
    published: Sequence[str]  # the topics of what it has published
    wheel_tag: str  # of a wheel that is built for its Python and CPU

    @property
    def toolchain(self) -> Toolchain:
        """Gives the compilers of the worker's own environment."""
        return self.toolchains[0]

    def to_bytes(self) -> bytes:
        toolchains = [toolchain.to_json() for toolchain in self.toolchains]
        return canonical_json(self._asdict() | {"toolchains": toolchains, "protocol": PROTOCOL})

    @classmethod
    def from_bytes(cls, sent: bytes) -> Self:
        """Raises one of UNREADABLE unless the worker speaks this protocol."""
        members = dict(json.loads(sent))
        if members.pop("protocol") != PROTOCOL:
            raise ValueError("the heartbeat is of another protocol")
        members["toolchains"] = [*map(Toolchain.from_json, members["toolchains"])]
        return cls(**members)


class Install(NamedTuple):
    """A client's request that workers install its compiler."""

    stage: str
    identity: str
    packages: dict[str, str]  # versions by name
    wheel_tags: Sequence[str] = ()  # only a worker that they suit would download the same files

    @property
    def name(self) -> str:
        """Hashes all its members, so that a wrong list of packages cannot block the right one."""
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
    compiler_seconds: float = 0  # how long the compiler itself has been seen to run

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
        return cls(**members | {"failure": failure, "entry": entry})
