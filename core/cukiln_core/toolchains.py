"""What a worker can compile with, and how a client's wish is matched to it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Raise this whenever the ladder may give other bytecode or findings for the same request.
CHECKS_VERSION = 1
# In a wish, in place of a compiler's hash.
ANY = "any"


class Toolchain(NamedTuple):
    """Stored in bundles and local caches, so a new member needs a default."""

    frontend: str  # the cuda-tile version
    python: str
    assembler: str  # a hash of the programs' content, since different builds print one version
    assembler_version: str  # what `tileiras --version` prints
    bytecode_version: str  # the newest that this frontend and this assembler share
    targets: list[str]
    checks_version: int
    listed_versions: str = ""  # what `tileiras --list-versions` prints
    nvrtc: str | None = None  # a hash of the library and the toolkit's headers
    host: str = ""  # the CPU that the assembler runs on; empty from a worker of release 1

    @property
    def assembler_release(self) -> str:
        found = re.search(r"\bV(\d+(?:\.\d+)+)", self.assembler_version)
        return found[1] if found else "0"


def choose_toolchain(
    offered: Iterable[Toolchain], frontend: str | None, assembler: str, nvrtc: str | None
) -> Toolchain | None:
    """The newest that has the wished compilers; beside the wished frontend if a worker has it."""
    fitting = [
        toolchain
        for toolchain in offered
        if assembler in (ANY, toolchain.assembler)
        and (nvrtc is None or (toolchain.nvrtc and nvrtc in (ANY, toolchain.nvrtc)))
    ]
    return max(
        fitting,
        key=lambda toolchain: (
            toolchain.frontend == frontend,
            version_numbers(toolchain.assembler_release),
            version_numbers(toolchain.python),
            toolchain.assembler,  # so that every server makes the same choice
        ),
        default=None,
    )


def version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
