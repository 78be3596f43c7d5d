"""Gathers the user's files that a CUDA source could include, for the request to carry.

It makes every search that NVRTC could make, in every folder, and leaves the choice among the
results to NVRTC. The request is shared only if each search gives the same in the copy.
"""

import os
import re
import stat
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from cukiln_compilers.files import is_folder, status
from cukiln_compilers.nvrtc.clock import may_read_the_clock
from cukiln_compilers.nvrtc.directives import Directives, read_directives, with_lines_joined
from cukiln_compilers.nvrtc.flags import Flags
from cukiln_compilers.nvrtc.macros import HeaderName, Macros, may_ask_about_headers
from cukiln_compilers.nvrtc.toolkit_includes import Index, names_searched_for
from cukiln_compilers.nvrtc.tree import Probe, Tree, cannot_travel
from cukiln_compilers.paths import package_root, project_root
from cukiln_core.errors import CannotCache
from cukiln_core.limits import MAX_REQUEST_BYTES

# These know a file by its inode, and a copy has one for each name.
_BY_IDENTITY = re.compile(r"\bonce\b|include_next")
_RENAMES_THE_FILE = re.compile(r"(#|%:)\W*(line\b|\d)")
# NVRTC also tries this suffix on a name that has none.
_DEFAULT_SUFFIX = ".stdh"
# JSON's escapes need room too.
_MAX_BYTES = MAX_REQUEST_BYTES * 3 // 4

_Inode = tuple[int, int]


class Copy(NamedTuple):
    include_folders: list[str]
    files: dict[str, str]  # one character for each byte


class Gathered(NamedTuple):
    copy: Copy
    project_copy: Copy | None  # with names relative to the project's root, if those differ
    reads_the_clock: bool


class _Folder(NamedTuple):
    path: str  # as NVRTC spells it for the system; relative inside the empty working folder
    location: str | None  # its place in the copy, with no `..`; None unless the path is absolute


class _File(NamedTuple):
    inode: _Inode
    text: str


def gather(
    source: str,
    headers: Mapping[str, str],
    flags: Flags,
    toolkit_includes: Callable[[], Index | None],
) -> Gathered:
    """Copies the files that the source could include, or raises CannotCache.

    `headers` are those that were given as text, by name.
    """
    if flags.with_own_files:
        raise cannot_travel(f"the flag {flags.with_own_files[0]} may use this machine's files")
    search = _Search(flags, headers)
    search.scan(_as_bytes(source), _Folder("", None))
    for name, text in headers.items():
        search.scan(_as_bytes(text), _Folder(os.path.dirname(name), None))
    for name in flags.pre_included:
        search.include(name, _Folder("", None))
    search.finish(toolkit_includes)

    def copy(root_of: Callable[[str], str]) -> Copy:
        locations = [str(folder.location) for folder in search.folders]
        tree = Tree(locations, search.files, root_of)
        for probe in search.probes:
            tree.require_same_result(probe)
        files = {tree.name_of(location): file.text for location, file in search.files.items()}
        return Copy(list(map(tree.name_of, locations)), files)

    copies, obstacles = [], []
    for root_of in (package_root, project_root):
        try:
            copies.append(copy(root_of))
        except CannotCache as obstacle:
            obstacles.append(obstacle)
    if not copies:
        raise obstacles[0]
    texts = (
        source,
        *headers.values(),
        *flags.others,
        *flags.definitions,
        *copies[0].files.values(),
    )
    reads_the_clock = may_read_the_clock([each for t in texts for each in with_lines_joined(t)])
    return Gathered(copies[0], copies[-1] if copies[-1] != copies[0] else None, reads_the_clock)


class _Search:
    def __init__(self, flags: Flags, headers: Mapping[str, str]) -> None:
        self.folders = [_Folder(path, _location_of(path)) for path in flags.folders]
        self.files: dict[str, _File] = {}  # by location
        self.probes: list[Probe] = []
        self._given_names = headers.keys()
        self._definitions = list(map(_as_bytes, flags.definitions))
        self._scanned: list[tuple[Directives, _Folder]] = []
        self._unscanned: list[tuple[str, _Folder]] = []
        self._names: set[str] = set()
        self._unfound: set[str] = set()  # the names that a search may take to the toolkit
        self._tried: dict[tuple[str | None, str, str], str | None] = {}
        # The files that NVRTC could choose, by the location of the including file's folder.
        self._choices: dict[str | None, set[str]] = defaultdict(set)
        self._visited: set[tuple[str, _Inode | None]] = set()
        self._walked: set[_Folder] = set()
        self._bytes = 0

    def scan(self, text: str, own_folder: _Folder) -> None:
        found = read_directives(text)
        if own_folder.location and found.computed_includes and not _RENAMES_THE_FILE.search(text):
            # A file that includes itself finds itself in the copy too, or fails there.
            others = [each for each in found.computed_includes if each.strip() != "__FILE__"]
            found = found._replace(computed_includes=others)
        self._scanned.append((found, own_folder))
        self._definitions += found.definitions
        for include in found.includes:
            self.include(_as_path(include.name), own_folder, include.is_quoted)

    def include(self, name: str, own_folder: _Folder | None, is_quoted: bool = False) -> None:
        self._names.add(name)
        if os.path.isabs(name):
            if name not in self._given_names:
                _require_absent_everywhere(name)
            return
        for spelling in (name,) if os.path.splitext(name)[1] else (name, name + _DEFAULT_SUFFIX):
            beside = own_folder and self._try(own_folder, spelling)
            found = [self._try(folder, spelling) for folder in self.folders]
            first = next(filter(None, found), None)
            if spelling == name and not (
                first or (beside and is_quoted) or name in self._given_names
            ):
                self._unfound.add(name)
            self._choices[own_folder and own_folder.location].update(filter(None, (beside, first)))

    def finish(self, toolkit_includes: Callable[[], Index | None]) -> None:
        """Scans the files that have been found until no more turn up.

        Each new file may bring includes, and definitions that change what others include.
        """
        toolkit_headers: set[str] = set()
        scanned = 0
        while self._unscanned or scanned != len(self._scanned):
            while self._unscanned:
                self.scan(*self._unscanned.pop())
            scanned = len(self._scanned)
            self._follow_macros()
            if not (self.folders and self._names):
                continue
            if (index := toolkit_includes()) is not None:
                for name in names_searched_for(index, [*self._names], toolkit_headers):
                    self.include(name, None)
            elif self._may_reach_the_toolkit():
                self._take_all_below(*self.folders)
        self._require_one_name_where_it_matters()

    def _may_reach_the_toolkit(self) -> bool:
        return bool(self._unfound) or any("_next" in file.text for file in self.files.values())

    def _follow_macros(self) -> None:
        conditions = [each for found, _ in self._scanned for each in found.conditions]
        is_computed = any(found.computed_includes for found, _ in self._scanned)
        if not (is_computed or may_ask_about_headers([*conditions, *self._definitions])):
            return
        macros = Macros(self._definitions)
        for found, own_folder in self._scanned:
            names = {name for each in found.computed_includes for name in macros.included_by(each)}
            asked = {name for each in found.conditions for name in macros.asked_about_by(each)}
            names |= asked
            if names or found.computed_includes or found.has_computed_question:
                # A macro of NVRTC's or the toolkit's may take part, and those are not known here.
                self._take_all_below(*self.folders)
            for name in sorted(names):
                self._include_computed(name, own_folder, is_optional=name in asked)

    def _include_computed(self, name: HeaderName, own_folder: _Folder, is_optional: bool) -> None:
        if not name.is_exact:
            # Were such a name really another, a plain #include would fail, and be run in place.
            may_differ_silently = is_optional or "__" in name.text
            if name.text.startswith("/") or (".." in name.text and may_differ_silently):
                raise cannot_travel(f"macros could make a path such as {name.text}")
            if os.path.isabs(own_folder.path):
                self._take_all_below(own_folder)
        self.include(_as_path(name.text), own_folder)

    def _take_all_below(self, *folders: _Folder) -> None:
        for folder in set(folders) - self._walked:
            self._walked.add(folder)
            for name in _names_below(folder.path):
                self._try(folder, name)

    def _try(self, folder: _Folder, name: str) -> str | None:
        """Gives the location of the file that is there."""
        path = os.path.join(folder.path, name)
        if (attempt := (folder.location, folder.path, name)) in self._tried:
            return self._tried[attempt]
        self._tried[attempt] = None
        if folder.location is None:
            if os.path.isabs(path):  # beside a header that was given under an absolute name
                _require_absent_everywhere(path)
            else:
                self.probes.append(Probe(None, path, None))
        elif (found := status(path)) and not stat.S_ISDIR(found.st_mode):
            self._tried[attempt] = location = os.path.normpath(os.path.join(folder.location, name))
            self.probes.append(Probe(folder.location, name, location))
            self._take(path, location, found)
        else:
            self.probes.append(Probe(folder.location, name, None))
        return self._tried[attempt]

    def _take(self, path: str, location: str, found: os.stat_result) -> None:
        inode = found.st_dev, found.st_ino
        if location not in self.files:
            self._bytes += found.st_size
            if self._bytes > _MAX_BYTES:
                raise cannot_travel(f"the headers are over the limit of {_MAX_BYTES >> 20} MiB")
            if not (stat.S_ISREG(found.st_mode) and os.access(path, os.R_OK)):
                raise cannot_travel(f"{path} is not a readable, regular file")
            text = Path(path).read_bytes().removeprefix(BOM_UTF8).decode("latin-1")
            self.files[location] = _File(inode, text)
        if self.files[location].inode != inode:
            raise cannot_travel(f"a symbolic link makes {path} another file than {location}")
        # Through links, one file can lie in two folders, and have other neighbours in each.
        own_folder = _Folder(os.path.dirname(path), os.path.dirname(location))
        if (visit := (location, _inode_of(own_folder.path))) not in self._visited:
            self._visited.add(visit)
            self._unscanned.append((self.files[location].text, own_folder))

    def _require_one_name_where_it_matters(self) -> None:
        first_names: dict[_Inode, str] = {}
        for location in sorted(self._readable()):
            inode, text = self.files[location]
            if (first := first_names.setdefault(inode, location)) != location:
                texts = (*with_lines_joined(text), *self._definitions)
                if any(map(_BY_IDENTITY.search, texts)):
                    raise cannot_travel(f"{first} and {location} are one file")

    def _readable(self) -> set[str]:
        """Gives the files that NVRTC could read: one that an earlier folder always hides is not."""
        texts = [*self._definitions, *(file.text for file in self.files.values())]
        if self._walked or any(
            "_next" in each for text in texts for each in with_lines_joined(text)
        ):
            return set(self.files)
        readable: set[str] = set()
        waiting = set(self._choices[None])
        while waiting:
            readable.add(location := waiting.pop())
            waiting |= self._choices[os.path.dirname(location)] - readable
        return readable


def _require_absent_everywhere(path: str) -> None:
    """Raises CannotCache unless an absolute path is absent both here and on any worker.

    A worker's NVRTC can reach only its own folder, and its toolkit's `include`.
    """
    steps = os.path.normpath(path).strip("/").split("/")
    if status(path) or "include" in steps or steps[0] == "proc":
        raise cannot_travel(f"{path} is included by its absolute path")


def _location_of(folder: str) -> str:
    """Gives the path as it is spelt, unless a `..` follows a link."""
    plain = os.path.normpath(folder)
    is_misleading = is_folder(folder) and _inode_of(plain) != _inode_of(folder)
    return os.path.realpath(folder, strict=True) if is_misleading else plain


def _names_below(folder: str, above: tuple[_Inode | None, ...] = ()) -> Iterator[str]:
    if not is_folder(folder):
        return
    if (inode := _inode_of(folder)) in above:
        raise cannot_travel(f"the symbolic link {folder} makes a loop")
    for name in sorted(os.listdir(folder)):
        if not (found := status(path := os.path.join(folder, name))):
            continue
        if stat.S_ISREG(found.st_mode):
            yield name
        elif name != ".git":
            yield from (f"{name}/{inner}" for inner in _names_below(path, (*above, inode)))


def _inode_of(path: str) -> _Inode | None:
    found = status(path)
    return found and (found.st_dev, found.st_ino)


def _as_bytes(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


def _as_path(name: str) -> str:
    return os.fsdecode(name.encode("latin-1"))
