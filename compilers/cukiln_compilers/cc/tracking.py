"""Works out a compile's Inputs from the files that the compiler says it has read.

Each name that it may have looked for is tried in every folder that it may have searched. What is
there and what is absent are both recorded, so the order of the search need not be known.
"""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.contents import (
    directives_in,
    has_changed_since,
    now,
    require_ordinary_file,
)
from cukiln_compilers.cc.directives import Directives, directives_of
from cukiln_compilers.cc.inputs import FOLDER, Inputs, maybe_in, state_of
from cukiln_compilers.cc.unit import Unit
from cukiln_compilers.files import status
from cukiln_core.errors import CannotCache
from cukiln_core.values import has_surrogates

PRECOMPILED_TOPIC = "precompiled header"  # in the memo, for one whose own inputs were tracked

_PRECOMPILED_SUFFIXES = (".gch", ".pch")
_THIN_ARCHIVE = b"!<thin>"

# Names by their first part. An empty part marks the end of one.
_NameTree = dict[str, "_NameTree"]


class Tracker:
    """Make it just before the compile. Its methods raise CannotCache."""

    def __init__(self, unit: Unit) -> None:
        self._unit, self._absolute, command = unit, unit.call.absolute, unit.command
        self._began_at = now()
        self._forced = [*command.forced_includes, *(["cuda_runtime.h"] * command.is_nvcc)]
        definitions = (f"#define {macro.replace('=', ' ', 1)}\n" for macro in command.macros)
        self._macros = directives_of(os.fsencode("".join(definitions)))
        self._earlier_listings = {
            folder: _listing(self._absolute(folder))
            for folder in map(_trimmed, [os.path.dirname(command.source), *unit.include_folders])
        }
        self._earlier_digests: dict[str, tuple[int, str]] = {}
        self._files: dict[str, str] = {}
        self._absent: dict[str, set[str]] = defaultdict(set)
        self._digests_by_size: dict[int, set[str]] = defaultdict(set)
        # Whether the project's code seems to use its own path, by a look at its literal includes.
        self.will_use_its_path = any([each.uses_its_path for each in self._projects_directives()])  # noqa: C419
        self.uses_its_path = False  # what the compile has then shown

    def inputs(self, headers: Sequence[str], libraries: Sequence[str]) -> Inputs:
        unit = self._unit
        sources = {path: self._add_source(path) for path in [unit.command.source, *headers]}
        for directives in (self._macros, *sources.values()):
            if directives.obstacle:
                raise CannotCache(directives.obstacle.reason, directives.obstacle.detail)
        self.uses_its_path = self._macros.uses_its_path or any(
            each.uses_its_path and self._is_the_projects(path) for path, each in sources.items()
        )
        self._look_for_headers(sources)
        self._look_for_libraries([*dict.fromkeys(libraries)])
        self._add_precompiled_headers()
        self._require_no_change_on_the_way()
        portable, absent = unit.roots.portable, defaultdict[str, set[str]](set)
        for folder, names in self._absent.items():
            absent[portable(folder)] |= names
        files = {portable(path): state for path, state in self._files.items()}
        inputs = Inputs(
            files, {folder: sorted(each) for folder, each in absent.items() if each}, {}
        )
        if has_surrogates([*files]):
            raise CannotCache(CcReason.UNUSUAL_FILE, "a path is not UTF-8")
        return inputs

    # Before the compile.

    def _projects_directives(self) -> Iterator[Directives]:
        yield self._macros
        waiting = [self._unit.command.source, *self._found_for(self._forced, "")]
        seen: set[tuple[int, int]] = set()
        while waiting:
            found = require_ordinary_file(absolute := self._absolute(path := waiting.pop()))
            if (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                digest = self._unit.digest_of(absolute, found)
                self._earlier_digests[os.path.normpath(absolute)] = found.st_ctime_ns, digest
                directives = directives_in(absolute, found)
                yield directives._replace(
                    uses_its_path=directives.uses_its_path and self._is_the_projects(path)
                )
                names = [name[1:-1] for name in directives.included]
                waiting += self._found_for(names, os.path.dirname(path))

    def _found_for(self, names: Iterable[str], own_folder: str) -> Iterator[str]:
        """Gives the project's files that have these names."""
        for folder in (own_folder, *self._unit.command.include_folders):
            if not self._unit.roots.is_installed(self._absolute(folder)):
                for path in (os.path.join(folder, name) for name in names):
                    found = status(self._absolute(path))
                    if found and stat.S_ISREG(found.st_mode) and self._is_the_projects(path):
                        yield path

    def _is_the_projects(self, path: str) -> bool:
        return not self._unit.roots.is_installed(os.path.dirname(self._absolute(path)))

    # After it.

    def _add_source(self, path: str) -> Directives:
        return directives_in(self._absolute(path), self._add_file(path))

    def _add_file(self, path: str) -> os.stat_result:
        if not status(absolute := self._absolute(path)):
            raise CannotCache(CcReason.FILE_CHANGED, f"{path} is gone")
        found = require_ordinary_file(absolute)
        self._files[path] = digest = self._unit.digest_of(absolute, found)
        self._digests_by_size[found.st_size].add(digest)
        # Looked at again, since it could have changed while it was being hashed.
        self._require_unchanged(path, os.stat(absolute), digest)
        return found

    def _require_unchanged(self, path: str, found: os.stat_result, digest: str = "") -> None:
        if has_changed_since(found, self._began_at):
            # It may only have been written just before, as a generated file is.
            earlier = self._earlier_digests.get(os.path.normpath(self._absolute(path)))
            if not (earlier and earlier == (found.st_ctime_ns, digest or earlier[1])):
                raise CannotCache(CcReason.FILE_CHANGED, path)

    def _look_for_headers(self, sources: dict[str, Directives]) -> None:
        unit, every = self._unit, [self._macros, *sources.values()]
        in_macros = {name for each in every for name in each.tested_in_macros}
        first = {*self._forced, *(name[1:-1] for name in sources[unit.command.source].included)}
        names = {name[1:-1] for each in every for name in each.included | each.tested}
        names |= {*self._forced, *self._names_in_search_path([*sources][1:])}
        if sources[unit.command.source].has_computed_include:
            first = names
        precompiled = {name + suffix for name in first for suffix in _PRECOMPILED_SUFFIXES}
        everywhere = _tree_of(names | precompiled)
        searched = {*map(_trimmed, unit.include_folders)}
        # A name in quotes is first looked for beside the file that has it.
        beside: dict[str, set[str]] = defaultdict(set)
        beside[""] |= {n + s for n in self._forced for s in ("", *_PRECOMPILED_SUFFIXES)}
        beside[_trimmed(os.path.dirname(unit.command.source))] |= precompiled
        beside["/"] |= {name[1:] for name in names | precompiled if name.startswith("/")}
        for path, each in sources.items():
            folder = _trimmed(os.path.dirname(path))
            beside[folder] |= {
                n[1:-1] for n in each.included | each.tested | in_macros if n[0] == '"'
            }
            searched |= {folder} if each.has_computed_include else set()
        for folder in searched:
            self._look_in(folder, everywhere)
        for folder, its_names in beside.items():
            self._look_in(folder, _tree_of(its_names))
        tested = {name[1:-1] for each in every for name in each.tested}
        for folder in searched | beside.keys():
            for name in tested if folder in searched else tested & beside[folder]:
                self._require_absent_all_along(folder, name)

    def _names_in_search_path(self, headers: Sequence[str]) -> Iterator[str]:
        """Gives each name by which the search could have found one, as for `#include MACRO`."""
        folders = [self._absolute(folder) for folder in self._unit.include_folders]
        starts = {
            f"{spell(each)}/" for each in folders for spell in (os.path.normpath, os.path.realpath)
        }
        paths = [os.path.normpath(self._absolute(path)) for path in headers]
        return (path[len(start) :] for start in starts for path in paths if path.startswith(start))

    def _look_for_libraries(self, libraries: Sequence[str]) -> None:
        names = set()
        for path in libraries:
            self._add_file(path)
            with open(self._absolute(path), "rb") as file:
                if file.read(len(_THIN_ARCHIVE)) == _THIN_ARCHIVE:
                    raise CannotCache(CcReason.UNTRACKED_INPUT, f"{path} is a thin archive")
            stem, suffix = os.path.splitext(name := os.path.basename(path))
            names |= {name, f"{stem}.so", f"{stem}.a"} if suffix in (".so", ".a") else {name}
        for folder in self._unit.library_folders:
            self._look_in(_trimmed(folder), _tree_of(names))

    def _look_in(self, folder: str, tree: _NameTree) -> None:
        names = tree.keys() - {""}
        maybe = maybe_in(self._absolute(folder), names)
        self._absent[folder] |= names.difference(maybe)
        for name in maybe:
            if (path := os.path.join(folder, name)) in self._files and not tree[name].keys() - {""}:
                continue
            if not (found := status(self._absolute(path))):
                self._absent[folder].add(name)
            elif not stat.S_ISDIR(found.st_mode):
                self._add_unread_file(path, found)
            else:
                self._files |= {path: FOLDER} if "" in tree[name] else {}
                self._look_in(path, tree[name])

    def _add_unread_file(self, path: str, found: os.stat_result) -> None:
        """It may be a file that was read under another name, or skipped as a copy of one."""
        state = state_of(found)
        if stat.S_ISREG(found.st_mode) and (alike := self._digests_by_size.get(found.st_size)):
            digest = self._unit.digest_of(self._absolute(path), found)
            state = digest if digest in alike else state
        self._require_unchanged(path, found)
        self._files.setdefault(path, state)

    def _require_absent_all_along(self, folder: str, name: str) -> None:
        """A file that was removed during the compile may have passed `__has_include`."""
        for part in _parts_of(name):
            if part in self._absent.get(folder, ()):
                found, earlier = status(self._absolute(folder)), self._earlier_listings.get(folder)
                was_absent = earlier is not None and part not in earlier
                if not was_absent and (
                    earlier or (found and has_changed_since(found, self._began_at))
                ):
                    raise CannotCache(CcReason.FILE_CHANGED, os.path.join(folder, name))
                return
            folder = os.path.join(folder, part)

    def _add_precompiled_headers(self) -> None:
        """gcc takes one in the place of its header, and looks at none of the files behind it."""
        unit = self._unit
        for path in [path for path in self._files if path.endswith(_PRECOMPILED_SUFFIXES)]:
            is_gccs = self._files[path] != FOLDER and not (
                unit.driver.is_clang or unit.command.is_nvcc
            )
            if is_gccs:
                self._add_file(path)
            if not (is_gccs and unit.cache.memo.metadata(PRECOMPILED_TOPIC, self._files[path])):
                raise CannotCache(CcReason.UNTRACKED_INPUT, f"cuKiln did not make {path}")

    def _require_no_change_on_the_way(self) -> None:
        """A link or a renamed folder can bring in old files, whose own times show nothing."""
        paths = {self._absolute(path) for path in self._files}
        seen = set(paths)
        while paths:
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    found = os.lstat(path)
                    was_moved = (
                        stat.S_ISDIR(found.st_mode) and found.st_ctime_ns != found.st_mtime_ns
                    )
                    if was_moved or stat.S_ISLNK(found.st_mode):
                        self._require_unchanged(path, found)
            paths = {*map(os.path.dirname, paths)} - seen
            seen |= paths
        for path in map(self._absolute, self._unit.command.options_files):
            if has_changed_since(os.stat(path), self._unit.called_at):
                raise CannotCache(CcReason.FILE_CHANGED, path)


def _tree_of(names: Iterable[str]) -> _NameTree:
    tree: _NameTree = {}
    for name in names:
        if not name.startswith("/") and "\0" not in name:
            branch = tree
            for part in (*_parts_of(name), ""):
                branch = branch.setdefault(part, {})
    return tree


def _parts_of(name: str) -> list[str]:
    return [part for part in name.split("/") if part]


def _trimmed(folder: str) -> str:
    """The working directory becomes empty, as it is in the paths that a compiler lists."""
    return "" if folder in (".", "./") else folder.rstrip("/") or folder[:1]


def _listing(folder: str) -> set[str] | None:
    try:
        return set(os.listdir(folder))
    except OSError:
        return None
