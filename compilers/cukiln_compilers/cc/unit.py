"""One source file with its flags and its compilers: all that is known before it is compiled."""

import functools
import os
import threading
from collections.abc import Iterator

from cukiln_compilers.cc import CcReason, gcc_arguments, nvcc_arguments
from cukiln_compilers.cc.caller import Call
from cukiln_compilers.cc.command import unknown_flag
from cukiln_compilers.cc.compiler import CC
from cukiln_compilers.cc.contents import digest_of, now, require_ordinary_file, require_replaceable
from cukiln_compilers.cc.directives import Directives, directives_of
from cukiln_compilers.cc.drivers import driver_of, locate
from cukiln_compilers.cc.request import CcRequest
from cukiln_compilers.cc.roots import Roots
from cukiln_compilers.cc.variables import add_variables, require_no_unknown_variable
from cukiln_compilers.files import is_folder, status
from cukiln_compilers.framework import Cache, OwnCompiler, Selector
from cukiln_compilers.paths import marked_folder
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.errors import CannotCache
from cukiln_core.limits import MIB
from cukiln_core.requests import Assembly, Label
from cukiln_core.values import has_surrogates

# A larger file is hashed on several cores, and its hash is kept in the local cache.
_MAX_HASHED_AT_ONCE = 8 * MIB
_hashing = threading.Lock()  # so that a parallel build hashes its compiler once


def selector_of(toolkit: Toolkit) -> Selector:
    return Selector(CC, toolkit=toolkit)


def identify(cache: Cache, toolkit: Toolkit) -> OwnCompiler:
    with _hashing:
        own = cache.own(selector_of(toolkit))
    assert own
    return own


class Unit:
    """Raises CannotCache if no key could describe the call."""

    def __init__(self, cache: Cache, call: Call) -> None:
        self.cache = cache
        self.called_at = now()
        program = locate(call, call.command[0])
        self.call = call = call._replace(command=[program, *call.command[1:]])
        is_nvcc = os.path.basename(program) == "nvcc"
        self.command = command = (
            nvcc_arguments.parse(call) if is_nvcc else gcc_arguments.parse(call)
        )
        add_variables(command)
        source = call.absolute(command.source)
        self.source_digest = self.digest_of(source, found := require_ordinary_file(source))
        self._outputs = [
            call.absolute(each) for each in (command.output, command.dependency_file) if each
        ]
        for path in self._outputs:
            require_replaceable(path)
        if self.is_an_output(found):
            raise CannotCache(CcReason.UNUSUAL_FILE, "the source is an output too")
        for folder in map(call.absolute, command.include_folders):
            if is_folder(folder) and not os.access(folder, os.X_OK):  # which fails the compiler
                raise CannotCache(CcReason.UNUSUAL_FILE, f"{folder} may not be searched")
        self.forced_includes = [*command.forced_includes, *(["cuda_runtime.h"] if is_nvcc else [])]

        self.driver = driver = driver_of(program, command)
        if is_nvcc:
            require_no_unknown_variable(call.environment, driver.toolkit.files)
        if command.is_header and driver.is_clang:
            raise CannotCache(CcReason.UNTRACKED_INPUT, "clang checks a precompiled header's files")
        self.own = identify(cache, driver.toolkit)
        self.tools = {name: identify(cache, each) for name, each in driver.other_toolkits.items()}

        self.include_folders = [*command.include_folders, *driver.include_folders]
        self.library_folders = [*command.library_folders, *driver.library_folders]
        installed = [*map(call.absolute, command.system_folders), *driver.include_folders]
        self.roots = Roots([*self._named_folders()], installed)
        self.request = self._request()
        self.label = Label(self.name, command.target, command.mode)

    @property
    def name(self) -> str:
        return os.path.basename(self.command.source)

    @functools.cached_property
    def macros(self) -> Directives:
        """Gives the directives that its `-D` flags amount to."""
        lines = (f"#define {macro.replace('=', ' ', 1)}\n" for macro in self.command.macros)
        return directives_of(os.fsencode("".join(lines)))

    def is_the_projects(self, path: str) -> bool:
        return not self.roots.is_installed(os.path.dirname(self.call.absolute(path)))

    def is_an_output(self, found: os.stat_result) -> bool:
        return any(each and os.path.samestat(each, found) for each in map(status, self._outputs))

    def digest_of(self, path: str, found: os.stat_result) -> str:
        """Gives the digest of the file at an absolute path."""
        if found.st_size <= _MAX_HASHED_AT_ONCE:
            return digest_of(path, found)
        return identify(self.cache, Toolkit(path, [path])).identity

    def _named_folders(self) -> Iterator[str]:
        command, cwd = self.command, self.call.cwd
        files = [command.source, *command.forced_includes]
        yield from map(os.path.dirname, files)
        yield from (path for _, path, _ in command.arguments if path and path not in files)
        yield from (*self.driver.include_folders, *self.driver.library_folders)
        if command.has_debug_info:
            # A debugger that starts in the project's root then finds each file.
            yield from filter(
                None, map(marked_folder, [self.call.absolute(command.source), f"{cwd}/."])
            )
            yield cwd

    def _request(self) -> CcRequest:
        command, portable = self.command, self.roots.portable
        if any(path.startswith("<") for _, path, _ in command.arguments):
            raise unknown_flag("a path that begins with <")
        arguments = [flag + portable(path) + rest for flag, path, rest in command.arguments]
        assembly = Assembly(self.own.identity, command.target, command.mode, False)
        request = CcRequest(assembly, self.name, arguments, self.source_digest, self._facts())
        if has_surrogates(request.to_json()):
            raise unknown_flag("an argument that is not UTF-8")
        return request

    def _facts(self) -> dict[str, str]:
        command, portable = self.command, self.roots.portable
        facts = {name: each.identity for name, each in self.tools.items()} | {**self.driver.facts}
        # A compiler searches a folder only once, and the system's only after all others.
        real = [os.path.realpath(self.call.absolute(folder)) for folder in self.include_folders]
        searched = [*map(portable, [*self.driver.include_folders, *self.driver.library_folders])]
        facts["the compiler's search path"] = ascii([searched, [*map(real.index, real)]])
        if not self.cache.remaps_paths:
            facts["CUKILN_PATH_MAP"] = "off"
        if command.has_debug_info:
            facts["the working directory"] = portable(self.call.cwd)
        if command.is_relocatable:
            # nvcc names a unit's symbols after its path, and no two in one program may be alike.
            paths = map(self.call.absolute, (command.source, command.output))
            facts["the place in the project"] = ascii([*map(_in_its_project, paths)])
        return facts


def _in_its_project(path: str) -> str:
    path = os.path.normpath(path)
    return path.removeprefix(marked_folder(path) or "")
