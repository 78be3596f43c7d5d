"""What a compile depended on, and how this machine differs from that."""

import json
import os
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

from cukiln_compilers.cc.unit import Unit
from cukiln_compilers.cc.variables import OF_MESSAGES
from cukiln_compilers.files import status
from cukiln_core.values import canonical_json

# The states of a path whose content made no difference.
PRESENT, FOLDER = "present", "folder"
# The names of circumstances.
TERMINAL, OUTPUT, CWD = "the terminal", "the output's name", "the working directory"
PLACE_OF = "the place of "

_FEW_NAMES = 8  # to look at this many is quicker than to list their folder

Change = tuple[str, str, str]


class Inputs(NamedTuple):
    """What a compile depended on, with portable paths."""

    files: dict[str, str]  # the digest of each, or else PRESENT or FOLDER
    absent: dict[str, list[str]]  # by folder, the names that may have been looked for in vain
    circumstances: dict[str, str]  # those that show in its output or its messages
    tested_in_macros: list[str]  # for a precompiled header, what a unit that uses it may test

    def to_bytes(self) -> bytes:
        return canonical_json(self._asdict())

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        return cls(**json.loads(encoded))

    def changes_in(self, unit: Unit) -> Iterator[Change]:
        absolute, local = unit.call.absolute, unit.roots.local
        for name, expected in self.files.items():
            found = status(path := absolute(local(name)))
            if not found:
                yield name, "is gone", ""
            elif expected in (PRESENT, FOLDER) or not stat.S_ISREG(found.st_mode):
                if (state := state_of(found)) != expected:
                    yield name, "changed", state
            elif (digest := unit.digest_of(path, found)) != expected:
                yield name, "changed", digest
        for folder, names in self.absent.items():
            for name in sorted(maybe_in(path := absolute(local(folder)), names)):
                if status(f"{path}/{name}"):
                    yield os.path.join(folder, name), "appeared", ""
        for name, expected in self.circumstances.items():
            if (state := circumstance(unit, name)) != expected:
                yield name, "changed", state


def state_of(found: os.stat_result) -> str:
    return FOLDER if stat.S_ISDIR(found.st_mode) else PRESENT


def circumstance(unit: Unit, name: str) -> str:
    if name in OF_MESSAGES:
        return ascii(unit.call.environment.get(name, ""))
    if name == TERMINAL:
        return ascii(shows_colors(unit))
    if name == OUTPUT:
        return ascii(unit.command.output)
    return ascii(unit.call.cwd if name == CWD else unit.roots.local(name.removeprefix(PLACE_OF)))


def shows_colors(unit: Unit) -> bool:
    return unit.call.is_at_a_terminal and unit.call.environment.get("TERM", "dumb") != "dumb"


def maybe_in(folder: str, names: Collection[str]) -> Collection[str]:
    """Gives the names less those that the folder surely lacks, even if it ignores case."""
    if len(names) <= _FEW_NAMES:
        return names
    try:
        listed = {".", "..", *map(str.casefold, os.listdir(folder))}
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except PermissionError:  # it may still be searched
        return names
    return [name for name in names if name.casefold() in listed]
