"""Works out a compile's Inputs from the files that the compiler says it has read.

Each name that it may have looked for is tried in every folder that it may have searched. What is
there and what is absent are both recorded, so the order of the search need not be known.
"""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.contents import (
    directives_in,
    has_changed_since,
    now,
    require_ordinary_file,
)
from cukiln_compilers.cc.directives import Directives, directives_of
from cukiln_compilers.cc.inputs import FOLDER, Inputs, maybe_in, state_of
from cukiln_compilers.cc.project import ProjectFiles
from cukiln_compilers.cc.roots import trimmed
from cukiln_compilers.cc.search import PRECOMPILED_SUFFIXES, HeaderSearch, library_names
from cukiln_compilers.cc.unit import Unit
from cukiln_compilers.files import status
from cukiln_core.errors import CannotCache
from cukiln_core.values import has_surrogates

# The memo has this for each precompiled header that was tracked: the names that its macros test.
PRECOMPILED_TOPIC = "precompiled header"

_THIN_ARCHIVE = b"!<thin>"

# Names by their first part. An empty part marks the end of one.
_NameTree = dict[str, "_NameTree"]


class Tracker:
    """Works out the inputs of one compile.

    Make it just before the compile. Its methods raise CannotCache.
    """

    def __init__(self, unit: Unit) -> None:
        self._unit, self._absolute = unit, unit.call.absolute
        self._began_at = now()
        self.project = ProjectFiles(unit)
        folders = [*map(self._absolute, ["", *unit.include_folders]), *self.project.folders]
        self._earlier_listings = {
            each: _listing(each) for each in {*map(os.path.realpath, folders)}
        }
        self._files: dict[str, str] = {}
        self._absent: dict[str, set[str]] = defaultdict(set)
        self._digests_by_size: dict[int, set[str]] = defaultdict(set)
        # What `inputs` has found.
        self.uses_its_path = False
        self.absolute_names: set[str] = set()

    def inputs(self, headers: Sequence[str], libraries: Sequence[str]) -> Inputs:
        unit, portable = self._unit, self._unit.roots.portable
        sources = {path: self._add_source(path) for path in [unit.command.source, *headers]}
        for directives in (unit.macros, *sources.values()):
            if directives.obstacle:
                raise CannotCache(directives.obstacle.reason, directives.obstacle.detail)
        self.uses_its_path = any(
            each.uses_its_path and unit.is_the_projects(path) for path, each in sources.items()
        )
        self._look_for_headers(search := HeaderSearch(unit, sources, [unit.macros]))
        if precompiled := [*map(self._add_precompiled_header, self._precompiled_headers())]:
            self._look_for_headers(
                search := HeaderSearch(unit, sources, [unit.macros, *precompiled])
            )
        self._look_for_libraries([*dict.fromkeys(libraries)])
        self._require_no_change_on_the_way()
        self.absolute_names = search.absolute_names

        files = {portable(path): state for path, state in self._files.items()}
        if has_surrogates([*files]):
            raise CannotCache(CcReason.UNUSUAL_FILE, "a path is not UTF-8")
        absent = defaultdict[str, set[str]](set)
        for folder, names in self._absent.items():
            absent[portable(folder)] |= names
        listed = {folder: sorted(names) for folder, names in absent.items() if names}
        tested = sorted(search.tested_in_macros) if unit.command.is_header else []
        return Inputs(files, listed, {}, tested)

    def _add_source(self, path: str) -> Directives:
        return directives_in(self._absolute(path), self._add_file(path))

    def _add_file(self, path: str) -> os.stat_result:
        if not status(absolute := self._absolute(path)):
            raise CannotCache(CcReason.FILE_CHANGED, f"{path} is gone")
        found = require_ordinary_file(absolute)
        self._files[path] = digest = self._unit.digest_of(absolute, found)
        self._digests_by_size[found.st_size].add(digest)
        self._require_unchanged(absolute, os.stat(absolute))  # which covers the hashing too
        return found

    def _add_unread_file(self, path: str, found: os.stat_result) -> None:
        """Records a file that a search could have found, and that the compiler has not listed.

        It may be a file that was read under another name, or skipped as a copy of one.
        """
        state = state_of(found)
        if stat.S_ISREG(found.st_mode) and (alike := self._digests_by_size.get(found.st_size)):
            digest = self._unit.digest_of(self._absolute(path), found)
            state = digest if digest in alike else state
        self._require_unchanged(self._absolute(path), found)
        self._files.setdefault(path, state)

    def _precompiled_headers(self) -> list[str]:
        return [path for path in self._files if path.endswith(PRECOMPILED_SUFFIXES)]

    def _add_precompiled_header(self, path: str) -> Directives:
        """Records a precompiled header that cuKiln has made, and gives the names that it tests.

        gcc takes it in the place of its header, and looks at none of the files behind it.
        """
        unit, tested = self._unit, None
        if self._files[path] != FOLDER and not (unit.driver.is_clang or unit.command.is_nvcc):
            self._add_file(path)
            tested = unit.cache.memo.metadata(PRECOMPILED_TOPIC, self._files[path])
        if not tested:
            raise CannotCache(CcReason.UNTRACKED_INPUT, f"cuKiln did not make {path}")
        names = frozenset(tested["names"])
        return directives_of(b"")._replace(tested=names, tested_in_macros=names)

    def _look_for_headers(self, search: HeaderSearch) -> None:
        everywhere = _tree_of(search.names)
        for folder in search.folders:
            self._look_in(folder, everywhere)
        for folder, names in search.names_beside.items():
            self._look_in(folder, _tree_of(names))
        for folder, name in search.tests():
            self._require_absent_all_along(folder, name)

    def _look_for_libraries(self, libraries: Sequence[str]) -> None:
        for path in libraries:
            self._add_file(path)
            with open(self._absolute(path), "rb") as file:
                if file.read(len(_THIN_ARCHIVE)) == _THIN_ARCHIVE:
                    raise CannotCache(CcReason.UNTRACKED_INPUT, f"{path} is a thin archive")
        unit = self._unit
        if unit.command.links_a_program:
            self._require_only_the_compilers_shared_libraries(libraries)
        # A name in a linker script is first sought beside the script, and in the working directory.
        folders = {*map(trimmed, ["", *unit.library_folders, *map(os.path.dirname, libraries)])}
        names = _tree_of(library_names(unit, libraries))
        for folder in folders if libraries else ():
            self._look_in(folder, names)

    def _require_only_the_compilers_shared_libraries(self, libraries: Sequence[str]) -> None:
        """Raises CannotCache if a program links a shared library that is not the compiler's.

        Any other may have a search path of its own, for the libraries that it needs.
        """
        own = {*map(os.path.realpath, self._unit.driver.library_folders)}
        for folder, name in (os.path.split(self._absolute(path)) for path in libraries):
            if not (name.endswith((".a", ".o")) or os.path.realpath(folder) in own):
                raise CannotCache(CcReason.UNTRACKED_INPUT, f"a program is linked with {name}")

    def _look_in(self, folder: str, tree: _NameTree) -> None:
        names = tree.keys() - {""}
        maybe = maybe_in(self._absolute(folder), names)
        self._absent[folder] |= names.difference(maybe)
        for name in maybe:
            if (path := os.path.join(folder, name)) in self._files and len(tree[name]) == 1:
                continue
            if not (found := status(self._absolute(path))):
                self._absent[folder].add(name)
            elif stat.S_ISDIR(found.st_mode):
                self._files |= {path: FOLDER} if "" in tree[name] else {}
                self._look_in(path, tree[name])
            elif not (self._unit.command.is_header and self._unit.is_an_output(found)):
                self._add_unread_file(path, found)

    def _require_unchanged(self, path: str, found: os.stat_result) -> None:
        if has_changed_since(found, self._began_at) and not self.project.is_as_it_was(path, found):
            raise CannotCache(CcReason.FILE_CHANGED, path)

    def _require_absent_all_along(self, folder: str, name: str) -> None:
        """Raises CannotCache unless a name that is absent now was absent before the compile.

        A file that was removed during the compile may have passed `__has_include`.
        """
        for part in _parts_of(name):
            if part in self._absent.get(folder, ()):
                found = status(absolute := self._absolute(folder))
                if not found or has_changed_since(found, self._began_at):
                    earlier = self._earlier_listings.get(os.path.realpath(absolute))
                    if part in earlier if earlier is not None else found:
                        raise CannotCache(CcReason.FILE_CHANGED, os.path.join(folder, part))
                return
            folder = os.path.join(folder, part)

    def _require_no_change_on_the_way(self) -> None:
        """Raises CannotCache if a link or a folder above an input has changed during the compile.

        A link or a renamed folder can bring in old files, whose own times show nothing.
        """
        waiting = [*map(self._absolute, self._files)]
        seen = set(waiting)
        while waiting:
            above = [os.path.dirname(path := waiting.pop())]
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(path)
                if is_link := stat.S_ISLNK(found.st_mode):
                    above.append(os.path.join(os.path.realpath(above[0]), os.readlink(path)))
                was_moved = stat.S_ISDIR(found.st_mode) and found.st_ctime_ns != found.st_mtime_ns
                if is_link or was_moved:
                    self._require_unchanged(path, found)
            waiting += [each for each in above if each not in seen]
            seen.update(above)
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


def _listing(folder: str) -> set[str] | None:
    try:
        return set(os.listdir(folder))
    except OSError:
        return None
