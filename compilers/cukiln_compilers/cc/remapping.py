"""Keeps a call's roots out of its output, and ties the entry to those that show all the same."""

import os
import re
from collections.abc import Iterable, Iterator

from cukiln_compilers.cc.inputs import CWD, PLACE_OF
from cukiln_compilers.cc.unit import Unit
from cukiln_core.limits import MIB

# Only such a path passes whole through `-Wl,` and through the shell that nvcc runs.
PLAIN_PATH = re.compile(r"/[\w@%+./-]*")

_MAX_PATH_BYTES = 4096
_KINDS = ("macro", "debug")  # of prefix map: for `__FILE__`, and for debug info


class Remapping:
    def __init__(self, unit: Unit, uses_its_path: bool) -> None:
        """If the project's code `uses_its_path`, only what is installed gets other names."""
        self._unit = unit
        self.flags: list[str] = []
        self._hidden: set[str] = set()
        # gcc takes the last map that fits, so a root comes after any that it lies in.
        for name, path in reversed(unit.roots.spellings.items()):
            theirs = [(kind, old) for kind, old in unit.command.prefix_maps if _overlap(path, old)]
            may_map = self._may_map(path) and (not uses_its_path or unit.roots.is_installed(path))
            ours = [kind for kind in _KINDS if may_map and kind not in dict(theirs)]
            for kind in ["file"] if len(ours) == len(_KINDS) else ours:
                self.flags.append(f"-f{kind}-prefix-map={path}=.")
            mapped = {*ours, *(kind for kind, old in theirs if path.startswith(old.rstrip("/")))}
            if "macro" in mapped and ("debug" in mapped or not unit.command.has_debug_info):
                self._hidden.add(name)

    def places_that_show(
        self, files: Iterable[str], absolute_names: Iterable[str]
    ) -> Iterator[str]:
        """Yields the circumstances that show in the output, once the compile has ended.

        `files` are the portable paths of its inputs.
        """
        unit, command = self._unit, self._unit.command
        shows_all = command.shows_paths or command.is_header
        cwd = [unit.roots.portable(unit.call.cwd)] if command.has_debug_info else []
        used = _roots_of([*files, *cwd])
        showing = used if shows_all else (used - self._hidden) | self._found_in_output()
        # A header that is named by its whole path does not move with its root.
        showing |= _roots_of(map(unit.roots.portable, absolute_names))
        yield from (PLACE_OF + name for name in unit.roots.spellings if name in showing)
        yield from [CWD] if shows_all else []

    def _may_map(self, path: str) -> bool:
        unit = self._unit
        can_be_passed = PLAIN_PATH.fullmatch(path) if unit.command.is_nvcc else "=" not in path
        return bool(can_be_passed and unit.cache.remaps_paths and not unit.command.shows_paths)

    def _found_in_output(self) -> set[str]:
        """Gives the roots whose paths are in the output's bytes.

        No map reaches some paths, such as the one in clang's name for a lambda.
        """
        unit, found, text = self._unit, set[str](), b""
        sought = {name: os.fsencode(f"{path}/") for name, path in unit.roots.spellings.items()}
        with open(unit.call.absolute(unit.command.output), "rb") as file:
            while block := file.read(MIB):
                text = text[-_MAX_PATH_BYTES:] + block
                found |= {name for name, path in sought.items() if path in text}
        return found


def _roots_of(portable_paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in portable_paths}


def _overlap(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)
