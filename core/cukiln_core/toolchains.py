"""What a worker can compile with, and how the best fit for a client is chosen."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from cukiln_core.values import Json, from_members

# Raise this whenever the ladder may give other bytecode or findings for the same request.
CHECKS_VERSION = 1
# In a selector, in place of a compiler's identity.
ANY = "any"
# The stages that are members of their own in the JSON, each with its value when it is absent.
_VIEWS = {"frontend": "", "assembler": "", "nvrtc": None}


class Toolchain(NamedTuple):
    """One set of exact compilers.

    It is stored in SQL, bundles and local caches, so a new member needs a default.
    """

    # By stage: a version, or a hash of the files where different builds print one version.
    compilers: dict[str, str]
    python: str = ""
    assembler_version: str = ""  # what `tileiras --version` prints
    bytecode_version: str = ""  # the newest that this frontend and this assembler share
    targets: Sequence[str] = ()
    checks_version: int = CHECKS_VERSION
    listed_versions: str = ""  # what `tileiras --list-versions` prints
    host: str = ""  # the CPU that the assembler runs on; a stored toolchain may not name it

    @property
    def frontend(self) -> str:
        return self.compilers.get("frontend", "")

    @property
    def assembler(self) -> str:
        return self.compilers.get("assembler", "")

    @property
    def nvrtc(self) -> str | None:
        return self.compilers.get("nvrtc")

    @property
    def assembler_release(self) -> str:
        found = re.search(r"\bV(\d+(?:\.\d+)+)", self.assembler_version)
        return found[1] if found else "0"

    def to_json(self) -> Json:
        members: Json = self._asdict() | {"targets": list(self.targets)}
        others = dict(members.pop("compilers"))
        members |= {stage: others.pop(stage, absent) for stage, absent in _VIEWS.items()}
        return members | ({"compilers": others} if others else {})

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        compilers = {stage: sent[stage] for stage in _VIEWS if sent.get(stage)}
        return from_members(cls, sent | {"compilers": compilers | sent.get("compilers", {})})


def choose_toolchain(
    offered: Iterable[Toolchain], frontend: str | None, required: Mapping[str, str]
) -> Toolchain | None:
    """Gives the newest that has the `required` identity for each stage.

    `frontend` is only preferred.
    """

    def fits(toolchain: Toolchain) -> bool:
        has = toolchain.compilers
        return all(stage in has and each in (ANY, has[stage]) for stage, each in required.items())

    return max(
        filter(fits, offered),
        key=lambda toolchain: (
            toolchain.frontend == frontend,
            version_numbers(toolchain.assembler_release),
            version_numbers(toolchain.python),
            sorted(toolchain.compilers.items()),  # so that every server makes the same choice
        ),
        default=None,
    )


def version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
