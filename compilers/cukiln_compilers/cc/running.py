"""Has the launcher run the real compiler, with its paths remapped and its inputs listed."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from cukiln_compilers.cc import CcReason, inputs
from cukiln_compilers.cc.caller import Caller, Ran
from cukiln_compilers.cc.dependency_files import read_linkers_prerequisites, read_prerequisites
from cukiln_compilers.cc.inputs import Inputs
from cukiln_compilers.cc.tracking import Tracker
from cukiln_compilers.cc.unit import Unit
from cukiln_compilers.cc.variables import OF_MESSAGES
from cukiln_core.errors import CannotCache

# Only such a path passes whole through a prefix map, `-Wl,` and the shell that nvcc runs.
_PLAIN_PATH = re.compile(r"/[\w@%+./-]*")
_LISTING_SECONDS = 60  # after the compile, which does all that the listing does, has ended


class Tracked(NamedTuple):
    inputs: Inputs
    dependencies: list[str]  # those in the caller's dependency file, as portable paths


class Run:
    """Its methods raise CannotCache. The compile stands as long as `ran` is set."""

    def __init__(self, unit: Unit, caller: Caller) -> None:
        self._unit, self._caller = unit, caller
        self.ran: Ran | None = None

    def compile(self) -> Tracked:
        unit, command = self._unit, self._unit.command
        tracker = Tracker(unit)
        remapped = self._remapped_roots(tracker.will_use_its_path)
        folder = unit.call.environment.get("TMPDIR", "")
        folder = folder if _PLAIN_PATH.fullmatch(folder) else "/tmp"
        with tempfile.TemporaryDirectory(
            "", "cukiln-cc-", folder, ignore_cleanup_errors=True
        ) as scratch:
            headers, libraries = self._compile_in(scratch, remapped)
        found = tracker.inputs(headers, libraries)
        if tracker.uses_its_path and remapped != self._remapped_roots(True):
            self.ran = None
            raise CannotCache(CcReason.UNTRACKED_INPUT, "a computed include uses `__FILE__`")
        if found.files[unit.roots.portable(command.source)] != unit.source_digest:
            raise CannotCache(CcReason.FILE_CHANGED, command.source)
        if not all(each.is_unchanged() for each in (unit.own, *unit.tools.values())):
            raise CannotCache(CcReason.FILE_CHANGED, "the compiler")
        names = [*self._places_that_show(found, remapped), *self._circumstances_of_messages()]
        found.circumstances.update((name, inputs.circumstance(unit, name)) for name in names)
        return Tracked(found, [*map(unit.roots.portable, self._callers_dependencies())])

    def _compile_in(self, scratch: str, remapped: list[str]) -> tuple[list[str], list[str]]:
        """Gives the headers and the libraries that were read."""
        unit, command = self._unit, self._unit.command
        headers, libraries = f"{scratch}/headers.d", f"{scratch}/libraries.d"
        added, variables = [*self._host_flags(remapped)], {"TMPDIR": scratch}
        if command.is_nvcc:
            # nvcc's own list leaves out what its generated code includes. These add every pass.
            added = [f"-Xcompiler={flag}" for flag in added]
            variables |= {"SUNPRO_DEPENDENCIES": f"{headers} all"}
            variables |= {"CC_PRINT_HEADERS": "1", "CC_PRINT_HEADERS_FILE": headers}
        elif not command.dependency_flag:
            added += ["-MD", "-MF", headers]
        added += [f"-Wl,--dependency-file={libraries}"] * command.links
        program, *given = unit.call.command
        with self._listing_system_headers(headers):
            ran = self._caller.compile([program, *added, *given], variables)
            if ran.status:
                raise CannotCache(CcReason.FAILED, f"status {ran.status}")
            self.ran = ran
        if command.dependency_flag == "-MD" and not command.is_nvcc:
            read = self._callers_dependencies()
        else:
            read = read_prerequisites(headers)
        linked = read_linkers_prerequisites(libraries) if command.links else []
        read, linked = ([p for p in paths if not p.startswith(scratch)] for paths in (read, linked))
        return [*dict.fromkeys(read)], linked

    @contextlib.contextmanager
    def _listing_system_headers(self, path: str) -> Iterator[None]:
        """A compile writes only one list, so under -MMD a preprocessor beside it writes ours."""
        call, command = self._unit.call, self._unit.command
        if command.dependency_flag != "-MMD" or command.is_nvcc:
            yield
            return
        arguments = [call.command[0], *command.listing_arguments, "-w", "-M", "-MF", path]
        nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(arguments, cwd=call.cwd, env=call.environment, **nothing) as listing:  # type: ignore[call-overload]
            try:
                yield
                if listing.wait(_LISTING_SECONDS):
                    raise CannotCache(CcReason.UNTRACKED_INPUT, "its headers could not be listed")
            finally:
                listing.kill()

    def _host_flags(self, remapped: list[str]) -> Iterator[str]:
        """They come first, so the caller's own flags override them."""
        # gcc takes the last map that fits, so a root comes after any that it lies in.
        for name in reversed(remapped):
            yield f"-ffile-prefix-map={self._unit.roots.spellings[name]}=."
        if inputs.shows_colors(self._unit) and self._unit.call.environment.get("GCC_COLORS") != "":
            yield "-fdiagnostics-color=always"

    def _remapped_roots(self, uses_its_path: bool) -> list[str]:
        unit = self._unit
        if unit.command.shows_paths or not unit.cache.remaps_paths:
            return []
        return [
            name
            for name, path in unit.roots.spellings.items()
            if _PLAIN_PATH.fullmatch(path) and (not uses_its_path or unit.roots.is_installed(path))
        ]

    def _places_that_show(self, found: Inputs, remapped: list[str]) -> Iterator[str]:
        """An entry is used only where the roots that may show in its output have the same path."""
        unit, command = self._unit, self._unit.command
        shows_all = command.shows_paths or unit.is_header
        paths = [*found.files, *([unit.roots.portable(unit.call.cwd)] * command.has_debug_info)]
        used = {path.partition("/")[0] for path in paths}
        for name, path in unit.roots.spellings.items():
            is_mapped = name in remapped or path.startswith(tuple(command.mapped_folders))
            if name in used and (shows_all or not is_mapped):
                yield inputs.PLACE_OF + name
        if shows_all:
            yield inputs.CWD

    def _circumstances_of_messages(self) -> Iterator[str]:
        assert self.ran
        if messages := self.ran.stdout + self.ran.stderr:
            yield from (*OF_MESSAGES, inputs.TERMINAL)
        if os.fsencode(os.path.basename(self._unit.command.output)) in messages:
            yield inputs.OUTPUT

    def _callers_dependencies(self) -> list[str]:
        path = self._unit.command.dependency_file
        return read_prerequisites(self._unit.call.absolute(path)) if path else []
