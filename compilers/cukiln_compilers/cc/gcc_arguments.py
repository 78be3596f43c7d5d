"""Reads the arguments of gcc and clang. Raises CannotCache for any that is not understood."""

import os
import re

from cukiln_compilers.cc import CcReason, flags
from cukiln_compilers.cc.caller import Call
from cukiln_compilers.cc.command import Command, Words, unknown_flag
from cukiln_compilers.cc.dependency_files import quoted
from cukiln_core.errors import CannotCache
from cukiln_core.mode import Optimized

LANGUAGES = {".c": "c"} | dict.fromkeys((".cc", ".cp", ".cpp", ".cxx", ".c++", ".C", ".CPP"), "c++")
_HEADER_LANGUAGES = {".h": "c-header"} | dict.fromkeys((".hh", ".hpp", ".hxx"), "c++-header")
_OTHER_WORK = ("-E", "-S", "-M", "-MM", "-fsyntax-only")
_INCLUDE_FOLDER = re.compile(r"(-I|-isystem|-iquote|-idirafter)(?!-)(.*)", re.DOTALL)
_WITH_A_VALUE = re.compile(r"(-[BDULl]|--sysroot=?|-include$|-imacros$|--param$)(.*)", re.DOTALL)
_ABOUT_OUTPUTS = re.compile(r"(-o(?!bj|pt|bject)|-MF|-MT|-MQ)(.*)", re.DOTALL)
_PREFIX_MAP = re.compile(r"(-f(?:file|debug|macro)-prefix-map=)([^=]+)(=[^=]*)")


def parse(call: Call) -> Command:
    command, words = Command(call, is_nvcc=False, mode=Optimized(0, False)), Words(call.command[1:])
    compiles_only, language = False, "none"
    for word in words:
        start = len(words.taken) - 1
        if word.startswith("@"):
            words.insert(command.read_options(word[1:]))
            continue
        if _take_flag_about_outputs(command, word, words):
            continue
        if word == "-c":
            compiles_only = True
            continue
        if word.startswith("-x"):
            language = word[2:] or words.value_of(word)
            command.add(f"-x{language}")
        elif word in _OTHER_WORK:
            raise CannotCache(CcReason.NOT_ONE_COMPILE, word)
        elif word == "-" or not word.startswith("-"):
            command.add_source(word)
            command.language = _language_of(call, word, language)
        else:
            take_flag(command, word, words)
        command.listing_arguments += words.taken[start:]
    command.links = not (compiles_only or command.is_header)
    if not command.source or ((command.links or command.is_header) and not command.output):
        raise CannotCache(CcReason.NOT_ONE_COMPILE, "it names no source or no output")
    if command.links and any(each.flag.startswith("-flto") for each in command.arguments):
        raise unknown_flag("-flto in a link")
    if command.links_a_program and any("-rpath" in each.flag for each in command.arguments):
        raise unknown_flag("-rpath in the link of a program")
    command.add("link" if command.links else "-c")
    command.set_default_outputs(".o")
    if not command.dependency_targets:
        command.dependency_targets.append(quoted(command.output.removeprefix("./")))
    return command


def take_flag(command: Command, word: str, words: Words, prefix: str = "") -> None:
    """Takes one that nvcc may also pass on. `prefix` sets those apart in the key."""
    if found := _INCLUDE_FOLDER.fullmatch(word):
        command.add_include_folder(prefix + found[1], found[2] or words.value_of(word))
    elif found := _WITH_A_VALUE.fullmatch(word):
        _take_value(command, prefix, found[1], found[2] or words.value_of(word))
    elif found := _PREFIX_MAP.fullmatch(word):
        command.add(prefix + found[1], found[2], found[3])
        kinds = [kind for kind in ("macro", "debug") if re.match(f"-f(file|{kind})", word)]
        command.prefix_maps += [(kind, found[2]) for kind in kinds]
    elif word.startswith("-Wl,"):
        _check_linker_flags(word)
        command.add(prefix + word)
    elif flags.GCC_MACHINE.fullmatch(word):
        command.add(prefix + word)
        command.machine_flags.append(word)
    elif flags.GCC.fullmatch(word) or flags.GCC_SHOWING_PATHS.fullmatch(word):
        command.add(prefix + word)
        _note_what_it_does(command, word)
    else:
        raise unknown_flag(word)


def _take_value(command: Command, prefix: str, flag: str, value: str) -> None:
    if flag in ("-include", "-imacros"):
        command.add_forced_include(prefix + flag, value)
    elif flag == "-L" and not value.startswith(("=", "$SYSROOT")):
        command.add(prefix + flag, value)
        command.library_folders.append(value)
    elif flag.startswith("--sysroot") and value.startswith("/"):
        command.add(prefix + "--sysroot=", value)
        command.machine_flags.append(f"--sysroot={value}")
    elif flag == "-B" and value.startswith("/"):
        command.add(prefix + flag, value)
        command.machine_flags.append(flag + value)
    elif flag in ("-D", "-U", "-l", "--param"):
        command.add(prefix + flag + value)
        command.macros += [value] if flag == "-D" else []
    else:
        raise unknown_flag(flag + value)


def _take_flag_about_outputs(command: Command, word: str, words: Words) -> bool:
    if word in ("-MD", "-MMD"):
        if command.dependency_flag not in ("", word):
            raise unknown_flag("both -MD and -MMD")
        command.dependency_flag = word
    elif word == "-MP":
        command.has_phony_targets = True
    elif found := _ABOUT_OUTPUTS.fullmatch(word):
        flag, value = found[1], found[2] or words.value_of(word)
        if flag == "-o":
            command.output = value
        elif flag == "-MF":
            command.dependency_file = value
        else:
            command.dependency_targets.append(quoted(value) if flag == "-MQ" else value)
    else:
        return False
    return True


def _note_what_it_does(command: Command, flag: str) -> None:
    command.has_debug_info |= bool(flags.GCC_DEBUG_INFO.fullmatch(flag))
    command.shows_paths |= bool(flags.GCC_SHOWING_PATHS.fullmatch(flag))
    command.macros += re.findall(",-D([^,]+)", flag) if flag.startswith("-Wp,") else []
    if flag.startswith("-O") and not command.is_nvcc:
        level = flag[2:]
        command.mode = Optimized(int(level) if level.isdigit() else 2, False)


def _check_linker_flags(word: str) -> None:
    passed = iter(word.split(",")[1:])
    for flag in passed:
        has_its_value = flag in flags.LINKER_WITH_A_VALUE and next(passed, None)
        if not (has_its_value or flags.LINKER.fullmatch(flag)):
            raise unknown_flag(word)


def _language_of(call: Call, source: str, given: str) -> str:
    by_suffix = LANGUAGES | _HEADER_LANGUAGES
    if given != "none":
        language = given
    else:
        language = by_suffix.get(os.path.splitext(source)[1], "")
        if "++" in os.path.basename(call.command[0]) and language in ("c", "c-header"):
            language = language.replace("c", "c++", 1)
    if language not in by_suffix.values():
        raise CannotCache(CcReason.NOT_ONE_COMPILE, f"{source} is not C or C++")
    return language
