"""Reads the arguments of nvcc. Raises CannotCache for any that is not understood."""

import os
import re

from cukiln_compilers.cc import CcReason, flags, gcc_arguments
from cukiln_compilers.cc.caller import Call
from cukiln_compilers.cc.command import Command, Words, split_words, unknown_flag
from cukiln_core.errors import CannotCache
from cukiln_core.mode import Debug, Optimized

FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")

_SHORT_NAMES = {
    "--compile": "-c",
    "--cubin": "-cubin",
    "--ptx": "-ptx",
    "--fatbin": "-fatbin",
    "--device-c": "-dc",
    "--device-w": "-dw",
    "--relocatable-device-code": "-rdc",
    "--output-file": "-o",
    "--generate-dependencies-with-compile": "-MD",
    "--generate-nonsystem-dependencies-with-compile": "-MMD",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
    "--generate-dependency-targets": "-MP",
    "--pre-include": "-include",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--library-path": "-L",
    "--library": "-l",
    "--compiler-bindir": "-ccbin",
    "--compiler-options": "-Xcompiler",
    "--ptxas-options": "-Xptxas",
    "--gpu-architecture": "-arch",
    "--generate-code": "-gencode",
    "--debug": "-g",
    "--device-debug": "-G",
    "--generate-line-info": "-lineinfo",
    "--options-file": "-optf",
    "--threads": "-t",
    "--x": "-x",
    "--forward-unknown-to-host-compiler": "-forward-unknown-to-host-compiler",
}
_SUFFIXES = {"-c": ".o", "-dc": ".o", "-dw": ".o"} | {f"-{s}": f".{s}" for s in ("cubin", "ptx")}
_SUFFIXES |= {"-fatbin": ".fatbin"}
_TOOLS = {"-Xptxas": flags.PTXAS, "-Xfatbin": flags.FATBINARY, "-Xcudafe": flags.CUDAFE}
_WITH_A_VALUE = {"-include", "-D", "-U", "-I", "-isystem", "-L", "-l", "-ccbin", "-Xcompiler"}
_WITH_A_VALUE |= {"-arch", "-gencode", "-rdc", "-t", "-x", *_TOOLS}
_JOINED = re.compile(r"(-[DUIL]|-t(?=\d)|-l(?!ineinfo|ib$|ink$|to|dir))(?!=)(.+)", re.DOTALL)
_OTHER_WORK = re.compile(r"--?(E|M|MM|preprocess|dlink|device-link|lib|link|run|cuda|dryrun)")
# nvcc runs its tools through a shell, which would expand these.
_EXPANDED = re.compile(r"[$`]")
_EXPANDED_UNLESS_QUOTED = re.compile(r"[\\;|&<>*?~\[{(]")


def parse(call: Call) -> Command:
    before, after = (call.environment.get(name, "") for name in FLAG_VARIABLES)
    if re.search(r"""["'\\]""", before + after):
        raise unknown_flag(f"the quoting in {' or '.join(FLAG_VARIABLES)}")
    words = Words([*before.split(), *call.command[1:], *after.split()])
    command = Command(call, is_nvcc=True, host_compiler=call.environment.get("NVCC_CCBIN", ""))
    phases, problem = [], None
    for word in words:
        flag, value = _split(word)
        if flag in _SUFFIXES:
            phases.append(flag)
        elif flag == "-optf":
            for path in reversed((value or words.value_of(flag)).split(",")):
                words.insert(command.read_options(path))
        elif not _take_flag_about_outputs(command, flag, value, words):
            try:
                _take(command, word, words)
            except CannotCache as obstacle:
                problem = problem or obstacle
    if len(phases) != 1 or not command.source:
        raise CannotCache(CcReason.NOT_ONE_COMPILE, "it needs one of -c, -cubin, -ptx and -fatbin")
    if problem:
        raise problem
    if expanded := next(filter(_EXPANDED.search, words.taken), None):
        raise unknown_flag(expanded)
    return _completed(command, phases[0])


def _completed(command: Command, phase: str) -> Command:
    by_suffix = gcc_arguments.LANGUAGES | {".cu": "cu"}
    command.language = command.language or by_suffix.get(os.path.splitext(command.source)[1], "")
    if command.language not in by_suffix.values():
        raise CannotCache(CcReason.NOT_ONE_COMPILE, f"{command.source} is not CUDA, C or C++")
    command.add(phase)
    command.is_relocatable |= phase == "-dc"
    command.set_default_outputs(_SUFFIXES[phase])
    if not command.dependency_targets:
        command.dependency_targets.append(command.output)
    return command


def _split(word: str) -> tuple[str, str]:
    """Gives the flag's short name, and its value if that is in the same word."""
    if found := _JOINED.fullmatch(word):
        return found[1], found[2]
    flag, _, value = word.partition("=")
    return _SHORT_NAMES.get(flag, flag), value


def _take_flag_about_outputs(command: Command, flag: str, value: str, words: Words) -> bool:
    if flag in ("-MD", "-MMD"):
        command.dependency_flag = flag
    elif flag == "-MP":
        command.has_phony_targets = True
    elif flag == "-o":
        command.output = value or words.value_of(flag)
    elif flag == "-MF":
        command.dependency_file = value or words.value_of(flag)
    elif flag == "-MT":
        command.dependency_targets = [value or words.value_of(flag)]
    else:
        return False
    return True


def _take(command: Command, word: str, words: Words) -> None:
    flag, value = _split(word)
    if word == "-" or not word.startswith("-"):
        command.add_source(word)
    elif _OTHER_WORK.fullmatch(flag):
        raise CannotCache(CcReason.NOT_ONE_COMPILE, word)
    elif flag in _WITH_A_VALUE:
        _take_value(command, flag, value or words.value_of(flag))
    elif flags.NVCC_WITH_A_VALUE.fullmatch(flag):
        command.add(f"{flag}={value or words.value_of(flag)}")
    elif flag in ("-g", "-G", "-lineinfo"):
        command.add(word)
        command.has_debug_info = True
        command.shows_paths |= flag != "-g"
        if flag != "-g" and command.mode != Debug():
            command.mode = Debug() if flag == "-G" else Optimized(3, True)
    elif flags.NVCC_SWITCHES.fullmatch(word) or flag == "-forward-unknown-to-host-compiler":
        command.add(word)
    else:  # nvcc itself fails unless it has been told to forward it
        gcc_arguments.take_flag(command, word, Words([]))


def _take_value(command: Command, flag: str, value: str) -> None:
    if flag in ("-I", "-isystem"):
        for folder in _paths_in(flag, value):
            command.add_include_folder(flag, folder)
    elif flag == "-include":
        for name in _paths_in(flag, value):
            command.add_forced_include(flag, name)
    elif flag == "-Xcompiler":
        for word in (passed := Words(_passed_on(flag, value))):
            gcc_arguments.take_flag(command, word, passed, "-Xcompiler=")
    elif flag in _TOOLS:
        if not all(map(_TOOLS[flag].fullmatch, _passed_on(flag, value))):
            raise unknown_flag(f"{flag} {value}")
        command.add(f"{flag}={value}")
    elif flag == "-ccbin":
        if command.host_compiler not in (value, command.call.environment.get("NVCC_CCBIN", "")):
            raise unknown_flag("a second -ccbin")
        command.host_compiler = value
    elif flag in ("-L", "-l") or (flag == "-t" and value.isdecimal()):
        pass  # they change nothing in one unit's output
    else:
        command.add(flag + value if flag in ("-D", "-U") else f"{flag}={value}")
        _note_what_it_does(command, flag, value)


def _note_what_it_does(command: Command, flag: str, value: str) -> None:
    if flag == "-D":
        command.macros.append(value)
    elif flag == "-x":
        command.language = value
    elif flag == "-rdc":
        command.is_relocatable = value != "false"
    elif flag in ("-arch", "-gencode") and not command.target:
        real = re.search(r"sm_\d{2,3}[a-z]?\b", value)
        found = real or re.search(r"compute_\d{2,3}[a-z]?\b", value)
        command.target = found[0] if found else ""


def _paths_in(flag: str, value: str) -> list[str]:
    if re.search(r"""["\\]""", value):
        raise unknown_flag(f"{flag} {value}")
    return value.split(",")


def _passed_on(flag: str, value: str) -> list[str]:
    if _EXPANDED_UNLESS_QUOTED.search(value):
        raise unknown_flag(f"{flag} {value}")
    return split_words(value.replace(",", " "))
