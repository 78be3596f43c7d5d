"""What `cukiln doctor` asks of each compiler, and what it gets back."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cukiln_core.toolchains import Toolchain
from cukiln_core.wheel_tags import suits


class Diagnosis(NamedTuple):
    topic: str
    seen: str
    fix: str = ""  # empty when all is well


class Farm(NamedTuple):
    """What the server offers, and what this machine's settings ask of it."""

    offered: list[Toolchain]
    installers: Sequence[str]  # the wheel tags of the workers that install compilers on demand
    stages_from_server: Collection[str]
    is_named: bool  # whether CUKILN_FRONTENDS asks for this framework by name
    uploads: bool  # whether this client shares what it compiles itself

    def installs(self, wheel_tags: Sequence[str]) -> bool:
        return any(suits(wheel_tags, each) for each in self.installers)
