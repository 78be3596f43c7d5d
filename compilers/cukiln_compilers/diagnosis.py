"""What `cukiln doctor` asks of each compiler, and what it gets back."""

from collections.abc import Collection
from typing import NamedTuple

from cukiln_core.toolchains import Toolchain


class Diagnosis(NamedTuple):
    topic: str
    seen: str
    fix: str = ""  # empty when all is well


class Farm(NamedTuple):
    """What the server offers, and what this machine's settings ask of it."""

    offered: list[Toolchain]
    installs: bool  # whether a worker installs a client's compiler on demand
    stages_from_server: Collection[str]
    is_named: bool  # whether CUKILN_FRONTENDS asks for this framework by name
    uploads: bool  # whether this client shares what it compiles itself
