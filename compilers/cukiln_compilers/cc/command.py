"""What a call of a compiler asks for, once its arguments have been understood."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.caller import Call
from cukiln_compilers.cc.contents import require_ordinary_file
from cukiln_core.errors import CannotCache
from cukiln_core.mode import CodegenMode, Optimized

_MAX_OPTIONS_FILES = 64


class Argument(NamedTuple):
    """A part of the key. Its path is keyed by where it lies in a root."""

    flag: str
    path: str = ""
    rest: str = ""


@dataclasses.dataclass
class Command:
    call: Call
    is_nvcc: bool
    arguments: list[Argument] = dataclasses.field(default_factory=list)
    source: str = ""
    language: str = ""  # as `-x` names it
    output: str = ""
    links: bool = False
    target: str = ""
    mode: CodegenMode = dataclasses.field(default_factory=lambda: Optimized(3, False))
    host_compiler: str = ""  # nvcc's `-ccbin`

    include_folders: list[str] = dataclasses.field(default_factory=list)
    system_folders: list[str] = dataclasses.field(default_factory=list)  # some of those
    library_folders: list[str] = dataclasses.field(default_factory=list)
    forced_includes: list[str] = dataclasses.field(default_factory=list)
    macros: list[str] = dataclasses.field(default_factory=list)
    machine_flags: list[str] = dataclasses.field(default_factory=list)
    options_files: list[str] = dataclasses.field(default_factory=list)
    prefix_maps: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # kind and prefix

    has_debug_info: bool = False
    shows_paths: bool = False  # where no prefix map reaches them
    is_relocatable: bool = False

    dependency_flag: str = ""  # -MD or -MMD
    dependency_file: str = ""
    dependency_targets: list[str] = dataclasses.field(default_factory=list)  # quoted for make
    has_phony_targets: bool = False
    # The arguments less those that name an output, to list the headers with.
    listing_arguments: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_c(self) -> bool:
        return self.language in ("c", "c-header")

    @property
    def is_header(self) -> bool:
        return self.language.endswith("-header")

    @property
    def links_a_program(self) -> bool:
        """Says whether it links an executable.

        Only then does the linker also look for the libraries that its libraries need.
        """
        return self.links and Argument("-shared") not in self.arguments

    def add(self, flag: str, path: str = "", rest: str = "") -> None:
        self.arguments.append(Argument(flag, path, rest))

    def add_include_folder(self, flag: str, folder: str) -> None:
        # The last three are in the sysroot, or split the search path.
        if not folder or folder == "-" or folder.startswith(("=", "$SYSROOT")):
            raise unknown_flag(flag + folder)
        self.add(flag, folder)
        self.include_folders.append(folder)
        if flag.endswith(("isystem", "idirafter", "_INCLUDE_PATH=")):
            self.system_folders.append(folder)

    def add_forced_include(self, flag: str, name: str) -> None:
        self.add(flag, name)
        self.forced_includes.append(name)

    def add_source(self, path: str) -> None:
        if self.source or path == "-":
            raise CannotCache(CcReason.NOT_ONE_COMPILE, "it has several inputs, or standard input")
        self.add("", path)
        self.source = path

    def set_default_outputs(self, suffix: str) -> None:
        self.output = self.output or os.path.splitext(os.path.basename(self.source))[0] + suffix
        if self.dependency_flag:
            self.add(self.dependency_flag)
            self.dependency_file = self.dependency_file or os.path.splitext(self.output)[0] + ".d"
        elif self.dependency_file or self.dependency_targets or self.has_phony_targets:
            raise unknown_flag("-MF, -MT or -MP without -MD")

    def read_options(self, path: str) -> list[str]:
        """Reads the words of an options file, and refuses any quoting that may be misread.

        Compilers and shells differ in how they take a backslash, and nvcc in single quotes.
        """
        self.options_files.append(path)
        if len(self.options_files) > _MAX_OPTIONS_FILES:
            raise unknown_flag(f"more than {_MAX_OPTIONS_FILES} options files")
        require_ordinary_file(self.call.absolute(path))
        with open(self.call.absolute(path), "rb") as file:
            text = os.fsdecode(file.read())
        if re.search(r"""\\[^"]|\0""", text) or ("'" in text and (self.is_nvcc or "\\" in text)):
            raise unknown_flag(f"the quoting in {path}")
        return split_words(text)


class Words(Iterator[str]):
    """The arguments that are still to be read."""

    def __init__(self, words: Sequence[str]) -> None:
        self._stack = [*reversed(words)]
        self.taken: list[str] = []

    def __next__(self) -> str:
        if not self._stack:
            raise StopIteration
        self.taken.append(word := self._stack.pop())
        return word

    def value_of(self, flag: str) -> str:
        if not (value := next(self, None)) or value.startswith("@"):
            raise unknown_flag(f"{flag} without a plain value")
        return value

    def insert(self, words: Sequence[str]) -> None:
        self._stack += reversed(words)


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise unknown_flag(f"the quoting of {text[:80]}") from None


def unknown_flag(flag: str) -> CannotCache:
    return CannotCache(CcReason.UNKNOWN_FLAG, flag)
