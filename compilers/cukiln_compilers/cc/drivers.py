"""Asks a compiler's driver which programs it runs, and where it looks for files."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from cukiln_compilers.cc import CcReason
from cukiln_compilers.cc.caller import Call
from cukiln_compilers.cc.command import Command, split_words
from cukiln_compilers.cc.programs import compiler_behind, program_behind
from cukiln_compilers.files import stamp_of
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import CannotCache

_QUESTION_SECONDS = 60
_MAX_ANSWERS = 256
_PASSED_TO_QUESTIONS = ("PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "CUDA_VISIBLE_DEVICES")
_C_LIBRARY = re.compile(r"(ld-linux|lib(c|m|dl|rt|pthread|util)\.so)")
_TOOLS_OF_NVCC = ("cudafe++", "cicc", "ptxas", "fatbinary")
# GNU ld searches these after the folders that the driver gives it.
_SEARCHED_BY_LINKER = re.compile(r'SEARCH_DIR\("=?([^"]+)"\)')

_Variables = tuple[tuple[str, str], ...]
_Answer = TypeVar("_Answer")


class Driver(NamedTuple):
    """All the compilers that take part in a call."""

    program: str
    toolkit: Toolkit
    other_toolkits: Mapping[str, Toolkit]  # by their name in a miss's reason
    is_clang: bool  # for nvcc, whether its host compiler is
    include_folders: Sequence[str]
    library_folders: Sequence[str]
    facts: Mapping[str, str]  # what else decides the output, by its name in a miss's reason


class _Host(NamedTuple):
    is_clang: bool
    programs: list[str]  # those with no folder are looked up in PATH
    settings_files: list[str]
    include_folders: list[str]
    machine: str  # a digest of all that the driver tells the compiler, "native" spelt out
    watched: list[str]  # if one of these changes, the answer may too


class _Linker(NamedTuple):
    programs: list[str]
    library_folders: list[str]
    watched: list[str]


class _Nvcc(NamedTuple):
    files: list[str]
    host: str
    path: str
    include_folders: list[str]
    watched: list[str]


def locate(call: Call, name: str, path: str | None = None) -> str:
    """Gives the real compiler that a command of this name runs."""
    if not (program := compiler_behind(_which(call, name, path))):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, name)
    return program


def driver_of(program: str, command: Command) -> Driver:
    call, environment = command.call, command.call.environment
    variables = tuple(
        (name, environment[name]) for name in _PASSED_TO_QUESTIONS if name in environment
    )
    if not command.is_nvcc:
        return _host_driver(program, command, environment.get("PATH"), variables)
    host_compiler = command.host_compiler
    named = call.absolute(host_compiler) if "/" in host_compiler else host_compiler
    nvcc = _while_unchanged(_ask_nvcc, program, named, variables)
    host = _host_driver(locate(call, nvcc.host, nvcc.path), command, nvcc.path, variables)
    facts = dict(host.facts)
    if any(each.flag == "-arch=native" for each in command.arguments):
        query = os.path.join(os.path.dirname(nvcc.files[0]), "__nvcc_device_query")
        facts["the native GPU"] = _ask_once((query,), variables)
    folders = [*nvcc.include_folders, *host.include_folders]
    toolkit, others = Toolkit(program, nvcc.files), {"the host compiler": host.toolkit}
    return Driver(program, toolkit, others, host.is_clang, folders, [], facts)


def _host_driver(program: str, command: Command, path: str | None, variables: _Variables) -> Driver:
    def toolkit_of(names: Sequence[str], more: Sequence[str] = ()) -> Toolkit:
        programs = tuple(_tool(command.call, name, path) for name in names)
        libraries = _libraries_of(programs, tuple(map(stamp_of, programs)), variables)
        return Toolkit(programs[0], [*dict.fromkeys([*programs, *libraries, *more])])

    language = "c" if command.is_c else "c++"
    flags = tuple(command.machine_flags)
    host = _while_unchanged(_ask_host, program, language, flags, variables)
    others, library_folders = {}, []
    if command.links:
        linker = _while_unchanged(_ask_linker, program, flags, variables)
        others["the linker"], library_folders = toolkit_of(linker.programs), linker.library_folders
    facts = {"the compiler's name": os.path.basename(program), "the target CPU": host.machine}
    toolkit = toolkit_of(host.programs, host.settings_files)
    folders = host.include_folders, library_folders
    return Driver(program, toolkit, others, host.is_clang, *folders, facts)


_answers: dict[tuple[object, ...], tuple[object, list[tuple[int, ...]]]] = {}
_asking = threading.Lock()


def _while_unchanged(ask: Callable[..., _Answer], *question: object) -> _Answer:
    """Remembers an answer, in this process alone, until a file that it has `watched` changes."""
    with _asking:  # or a parallel build would ask the same many times at its start
        answer, stamps = _answers.get(which := (ask, *question), (None, []))
        if not answer or stamps != [*map(stamp_of, answer.watched)]:  # type: ignore[attr-defined]
            if len(_answers) >= _MAX_ANSWERS:
                _answers.clear()
            answer = ask(*question)
            _answers[which] = answer, [*map(stamp_of, answer.watched)]  # type: ignore[attr-defined]
        return answer  # type: ignore[return-value]


def _ask_host(program: str, language: str, flags: tuple[str, ...], variables: _Variables) -> _Host:
    said = _ask([program, *flags, "-E", "-v", "-x", language, os.devnull], variables)
    step = re.search(r"^ (\S*/cc1(?:plus)? .*|.* -cc1 .*)$", said, re.MULTILINE)
    searched = re.search(r'^#include "\.\.\." search.*?^End of', said, re.MULTILINE | re.DOTALL)
    if not (step and searched):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, f"{program} is neither gcc nor clang")
    compiler, *told = split_words(step[1])
    is_clang = "-cc1" in told
    assembler = [] if is_clang else [_program_name(program, "as", flags, variables)]
    settings = re.findall(r"^(?:Reading specs from|Configuration file:) (.+)", said, re.MULTILINE)
    folders = re.findall(r"^ (.+)", searched[0], re.MULTILINE)
    folders += re.findall(r'^ignoring nonexistent directory "(.+)"', said, re.MULTILINE)
    machine = hashlib.sha256(ascii([word for word in told if "/" not in word]).encode())
    # A specs file may appear beside the compiler, and clang takes the newest gcc's headers.
    gccs = re.findall(r"^Selected GCC installation: (.+)", said, re.MULTILINE)
    watched = [program, *settings, *map(os.path.dirname, [program, compiler, *gccs])]
    watched += _folders_of_tools(flags)
    programs = [program, compiler, *assembler]
    return _Host(is_clang, programs, settings, folders, machine.hexdigest(), watched)


def _ask_linker(program: str, flags: tuple[str, ...], variables: _Variables) -> _Linker:
    linker, collect2 = (
        _program_name(program, name, flags, variables) for name in ("ld", "collect2")
    )
    if "--dependency-file" not in _ask([linker, "--help"], variables):
        raise CannotCache(
            CcReason.UNKNOWN_COMPILER, f"{linker} cannot list the files that it reads"
        )
    said = _ask([program, *flags, "-print-search-dirs"], variables)
    folders = said.partition("libraries: =")[2].partition("\n")[0].split(":")
    folders += _SEARCHED_BY_LINKER.findall(_ask([linker, "--verbose"], variables, may_fail=True))
    programs = [linker, *([collect2] if "/" in collect2 else [])]
    return _Linker(
        programs,
        [each.rstrip("/") for each in folders if each],
        [program, *_folders_of_tools(flags)],
    )


def _ask_nvcc(program: str, host_compiler: str, variables: _Variables) -> _Nvcc:
    """Reads only the settings that come from nvcc.profile, and the name of the host compiler."""
    chosen = ["-ccbin", host_compiler] if host_compiler else []
    said = _ask([program, *chosen, "--dryrun", "-E", "-x", "cu", os.devnull], variables)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)", said, re.MULTILINE))
    preprocessing = re.search(r"^#\$ (.* -E .*)", said, re.MULTILINE)
    if not (preprocessing and settings.keys() >= {"_HERE_", "PATH", "NVVMIR_LIBRARY_DIR"}):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, f"{program} does not describe its toolkit")
    path = f"{settings.get('CICC_PATH', '')}:{settings['PATH']}".lstrip(":")
    if not all(tools := [shutil.which(name, path=path) or "" for name in _TOOLS_OF_NVCC]):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, f"{program} lacks one of its tools")
    libraries = settings["NVVMIR_LIBRARY_DIR"]
    profile = os.path.join(settings["_HERE_"], "nvcc.profile")
    files = [*tools, program, profile, *(f"{libraries}/{n}" for n in sorted(os.listdir(libraries)))]
    words = split_words(" ".join(settings.get(n, "") for n in ("INCLUDES", "SYSTEM_INCLUDES")))
    folders = [word.removeprefix("-I") for word in words if word != "-isystem"]
    if not all(map(program_behind, tools)) or not all(map(os.path.isabs, folders)):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, f"{program} has an unusual toolkit")
    host = split_words(preprocessing[1])[0]
    watched = [*files, libraries, settings["_HERE_"], *filter(os.path.isabs, [host_compiler])]
    return _Nvcc(files, host, settings["PATH"], folders, watched)


@functools.lru_cache(_MAX_ANSWERS)
def _libraries_of(programs: tuple[str, ...], _stamps: object, variables: _Variables) -> list[str]:
    """Gives the shared libraries that these programs load.

    Most of clang, and of an assembler, is in shared libraries.
    """
    said = _ask(["ldd", *programs], variables, may_fail=True)
    found = dict(re.findall(r"^\t(\S+) => (/.*) \(", said, re.MULTILINE))
    return [path for name, path in sorted(found.items()) if not _C_LIBRARY.match(name)]


def _folders_of_tools(flags: Sequence[str]) -> list[str]:
    return [flag.removeprefix("-B") for flag in flags if flag.startswith("-B")]


def _program_name(program: str, tool: str, flags: Sequence[str], variables: _Variables) -> str:
    return _ask([program, *flags, f"-print-prog-name={tool}"], variables).strip()


def _tool(call: Call, name: str, path: str | None) -> str:
    if not (program := program_behind(_which(call, name, path))):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, f"{name} is a script")
    return program


def _which(call: Call, name: str, path: str | None) -> str:
    folders = (path or call.environment.get("PATH", os.defpath)).split(":")
    searched = ":".join(map(call.absolute, folders))
    if not (found := shutil.which(call.absolute(name) if "/" in name else name, path=searched)):
        raise CannotCache(CcReason.UNKNOWN_COMPILER, f"{name} was not found")
    return found


def _ask(command: Sequence[str], variables: _Variables, may_fail: bool = False) -> str:
    try:
        ran = subprocess.run(
            command,
            env={**dict(variables), "LC_ALL": "C"},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_QUESTION_SECONDS,
            check=not may_fail,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotCache(CcReason.UNKNOWN_COMPILER, str(error)) from None
    return os.fsdecode(ran.stdout)


_ask_once = functools.lru_cache(_MAX_ANSWERS)(_ask)
