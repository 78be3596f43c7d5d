"""Lists where a compiler may have looked for each name, from the files that it has read."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cukiln_compilers.cc.directives import Directives
from cukiln_compilers.cc.roots import trimmed
from cukiln_compilers.cc.unit import Unit

PRECOMPILED_SUFFIXES = (".gch", ".pch")

_SOURCE_SUFFIXES = (
    ".h",
    ".hh",
    ".hpp",
    ".hxx",
    ".cuh",
    ".inc",
    ".inl",
    ".def",
    ".c",
    ".cpp",
    ".cu",
)


class HeaderSearch:
    """The folders and names that a compile may have tried.

    Its folders are spelt as the compiler spells them, so the working directory is empty.
    """

    def __init__(
        self, unit: Unit, sources: Mapping[str, Directives], others: Sequence[Directives]
    ) -> None:
        """`sources` are the files that were read. `others` come from outside any of them."""
        source, every = sources[unit.command.source], [*others, *sources.values()]
        forced = unit.forced_includes
        self.tested_in_macros = {name for each in every for name in each.tested_in_macros}
        self.tested = _bare(name for each in every for name in each.tested)
        names = _bare(name for each in every for name in each.included) | self.tested
        names |= {*forced, *_names_in(unit, unit.include_folders, [*sources][1:])}
        if any(each.has_computed_include for each in every):
            names |= {*_names_in_macros(every, sources)}
        # Only the first header of a unit can be precompiled.
        first = names if source.has_computed_include else {*forced, *_bare(source.included)}
        precompiled = _precompiled(first)

        self.names = names | precompiled
        self.absolute_names = {name for name in self.names if name.startswith("/")}
        self.folders = {*map(trimmed, unit.include_folders)}  # in which any name may be sought
        # A name in quotes is first sought beside the file that has it.
        self.names_beside: dict[str, set[str]] = defaultdict(set)
        self.names_beside[""] |= {*forced, *_precompiled(forced)}
        self.names_beside["/"] |= {name[1:] for name in self.absolute_names}
        self.names_beside[trimmed(os.path.dirname(unit.command.source))] |= precompiled
        for path, each in sources.items():
            folder, own = trimmed(os.path.dirname(path)), each.included | each.tested
            self.names_beside[folder] |= _bare(
                n for n in own | self.tested_in_macros if n[0] == '"'
            )
            self.folders |= {folder} if each.has_computed_include else set()

    def tests(self) -> Iterator[tuple[str, str]]:
        """Gives each folder and name that `__has_include` may have tried."""
        yield from ((folder, name) for folder in self.folders for name in self.tested)
        for folder, names in self.names_beside.items():
            yield from ((folder, name) for name in names & self.tested)


def library_names(unit: Unit, libraries: Sequence[str]) -> Iterator[str]:
    """Yields each name that the linker may have looked for.

    A shared library takes the place of a static one, and the other way round.
    """
    yield from (flag[3:] for flag, *_ in unit.command.arguments if flag.startswith("-l:"))
    with_folders = _names_in(unit, ["", *unit.command.library_folders], libraries)
    for name in (*map(os.path.basename, libraries), *with_folders):
        stem, suffix = os.path.splitext(name)
        yield from (f"{stem}.so", f"{stem}.a") if suffix in (".so", ".a") else (name,)


def _names_in(unit: Unit, searched: Iterable[str], files: Sequence[str]) -> Iterator[str]:
    """Gives each name by which a search could have found one, as for `#include MACRO`."""
    folders = [unit.call.absolute(folder).rstrip("/") for folder in searched]
    starts = {f"{each}/" for f in folders for each in (f, os.path.normpath(f), os.path.realpath(f))}
    paths = {*map(unit.call.absolute, files)}
    paths |= {*map(os.path.normpath, paths)}
    return (path[len(start) :] for start in starts for path in paths if path.startswith(start))


def _names_in_macros(every: Sequence[Directives], sources: Iterable[str]) -> Iterator[str]:
    """Yields the texts of macros that could be a header's name.

    Most such texts are no header's name, and some, such as "/tmp", differ by machine.
    """
    read = {*map(os.path.basename, sources)}
    for name in _bare(name for each in every for name in each.defined):
        if name.endswith(_SOURCE_SUFFIXES) or os.path.basename(name) in read:
            yield name


def _precompiled(names: Iterable[str]) -> set[str]:
    return {name + suffix for name in names for suffix in PRECOMPILED_SUFFIXES}


def _bare(names: Iterable[str]) -> set[str]:
    return {name[1:-1] for name in names}
