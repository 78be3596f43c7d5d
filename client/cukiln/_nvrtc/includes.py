"""Gathers the user's files that a CUDA source could include, for the request to carry.

It reads directives without obeying `#if`, and takes a name from every folder that has it. That
may gather too much, never too little: which of them wins is left to NVRTC.
"""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from cukiln._paths import root_of
from cukiln_core.limits import MAX_REQUEST_BYTES

_FOLDER_FLAG = re.compile(r"(?:-I|--include-path)[= ]?\s*(.*)", re.DOTALL)
_PRE_INCLUDE_FLAG = re.compile(r"(?:-include|--pre-include)[= ]?\s*(.*)", re.DOTALL)
_FILE_FLAG = re.compile(r"--?(pch|create-pch|use-pch|time|fdevice-time-trace|apply-controls).*")
_GAP = r"(?:[ \t\f\v]|/\*.*?\*/)*"
_DIRECTIVE = rf"(?:^|(?<=\*/))[ \t\f\v]*(?:#|%:|\?\?=){_GAP}include(?:_next)?\b"
_INCLUDE = re.compile(
    rf'(?:{_DIRECTIVE}|__has_include(?:_next)?{_GAP}\(){_GAP}(?:"([^"\n]*)"|<([^>\n]*)>|)',
    re.DOTALL | re.MULTILINE,
)
_CLOCK = re.compile("__(DATE|TIME|TIMESTAMP)__")
# JSON's escapes need room too.
_MOST_BYTES = MAX_REQUEST_BYTES * 3 // 4


class Unshareable(Exception):
    """The compile may read files that cannot travel with it."""


class Gathered(NamedTuple):
    other_flags: list[str]
    folders: list[str]
    files: dict[str, str]  # one character for each byte
    reads_the_clock: bool


def gather(texts: Sequence[str], given_names: Iterable[str], extra: Sequence[str]) -> Gathered:
    """`texts` are the source and the headers that were given as text, under `given_names`."""
    folders, other_flags, pre_included = _split_flags(extra)
    search = _Search(folders, set(given_names))
    for name in pre_included:
        search.include(name, None)
    for text in texts:
        search.scan(text, None)
    search.follow()
    everything = (*texts, *other_flags, *search.files.values())
    name_of = _namer(folders, search.files)
    return Gathered(
        other_flags,
        [name_of(folder) for folder in folders],
        {name_of(path): text for path, text in search.files.items()},
        any(_CLOCK.search(_spliced(text)) for text in everything),
    )


def _split_flags(extra: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    folders, others, pre_included = [], [], []
    flags = iter(extra)
    for flag in flags:
        if _FILE_FLAG.fullmatch(flag.strip()):
            raise Unshareable(f"{flag} names a file")
        if found := _FOLDER_FLAG.fullmatch(flag.strip()):
            folders.append(os.path.abspath(found[1].strip('"') or next(flags, "")))
        elif found := _PRE_INCLUDE_FLAG.fullmatch(flag.strip()):
            pre_included.append(found[1] or next(flags, ""))
            others.append(f"--pre-include={pre_included[-1]}")
        else:
            others.append(flag)
    return folders, others, pre_included


class _Search:
    def __init__(self, folders: list[str], given_names: set[str]) -> None:
        self._folders = folders
        self._given_names = given_names
        self._unscanned: list[str] = []
        self._real_paths: set[str] = set()
        self._bytes = 0
        self._has_everything = False
        self.files: dict[str, str] = {}

    def scan(self, text: str, own_folder: str | None) -> None:
        for quoted, bracketed in _INCLUDE.findall(_spliced(text)):
            if name := quoted or bracketed:
                # A file's text has one character for each byte, and so do the names in it.
                self.include(
                    os.fsdecode(name.encode("latin-1")) if own_folder else name, own_folder
                )
            else:
                self._take_everything()

    def include(self, name: str, own_folder: str | None) -> None:
        if os.path.isabs(name) and name not in self._given_names:
            raise Unshareable(f"{name} is included by its absolute path")
        for folder in filter(None, (own_folder, *self._folders)):
            if os.path.isfile(path := os.path.join(folder, name)):
                self._take(path)

    def follow(self) -> None:
        while self._unscanned:
            path = self._unscanned.pop()
            self.scan(self.files[path], os.path.dirname(path))

    def _take_everything(self) -> None:
        """A macro names the file, so it could be any."""
        if not self._has_everything:
            self._has_everything = True
            for path in _files_below(self._folders):
                self._take(path)

    def _take(self, found_at: str) -> None:
        path, real_path = os.path.normpath(found_at), os.path.realpath(found_at)
        is_new = path not in self.files
        if os.path.realpath(path) != real_path or (is_new and real_path in self._real_paths):
            raise Unshareable(f"a symbolic link gives {real_path} a second name")
        if is_new:
            self._bytes += os.path.getsize(path)
            if self._bytes > _MOST_BYTES:
                raise Unshareable(f"the headers are over the limit of {_MOST_BYTES >> 20} MiB")
            self.files[path] = Path(path).read_bytes().removeprefix(BOM_UTF8).decode("latin-1")
            self._real_paths.add(real_path)
            self._unscanned.append(path)


def _files_below(folders: list[str]) -> Iterator[str]:
    for top in folders:
        for folder, inner, names in os.walk(top, followlinks=True):
            inner[:] = sorted(name for name in inner if name != ".git")
            paths = (os.path.join(folder, name) for name in sorted(names))
            yield from filter(os.path.isfile, paths)


def _spliced(text: str) -> str:
    return re.sub(r"(?:\\|\?\?/)[ \t]*(?:\r\n?|\n)", "", text).replace("\r", "\n")


def _namer(folders: list[str], files: Iterable[str]) -> Callable[[str], str]:
    """Names that keep every `..` working, and do not say where the project is checked out."""
    roots = list(dict.fromkeys(PurePath(root_of(os.path.join(folder, "_"))) for folder in folders))
    roots = [root for root in roots if not any(other in root.parents for other in roots)]
    if not all(any(root in PurePath(path).parents for root in roots) for path in files):
        roots = [PurePath(os.path.commonpath([*roots, *files]))]

    def name_of(path: str) -> str:
        number = next(n for n, root in enumerate(roots) if PurePath(path).is_relative_to(root))
        return str(str(number) / PurePath(path).relative_to(roots[number]))

    return name_of
