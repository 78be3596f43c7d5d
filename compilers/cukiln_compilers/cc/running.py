"""Has the launcher run the real compiler, with its paths remapped and its inputs listed."""

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from cukiln_compilers.cc import CcReason, inputs
from cukiln_compilers.cc.caller import Caller, ProcessResult
from cukiln_compilers.cc.contents import directives_in, require_ordinary_file
from cukiln_compilers.cc.dependency_files import read_linkers_prerequisites, read_prerequisites
from cukiln_compilers.cc.inputs import Inputs
from cukiln_compilers.cc.remapping import PLAIN_PATH, Remapping
from cukiln_compilers.cc.tracking import Tracker
from cukiln_compilers.cc.unit import Unit
from cukiln_compilers.cc.variables import OF_MESSAGES
from cukiln_core.errors import CannotCache

_LISTING_SECONDS = 60  # counted from the end of the compile, which does more than the listing


class Tracked(NamedTuple):
    inputs: Inputs
    dependencies: list[str]  # those in the caller's dependency file, as portable paths


class Run:
    """One run of the real compiler.

    Its methods raise CannotCache. The compile stands as long as `ran` is set.
    """

    def __init__(self, unit: Unit, caller: Caller) -> None:
        self._unit, self._caller = unit, caller
        self.ran: ProcessResult | None = None
        self.failed: ProcessResult | None = (
            None  # its messages have remapped paths, so it must run again
        )
        self._listed_bytes = 0

    def compile(self) -> Tracked:
        unit, command = self._unit, self._unit.command
        tracker = Tracker(unit)
        remapping = Remapping(unit, tracker.project.uses_its_path)
        folder = unit.call.environment.get("TMPDIR", "")
        folder = folder if PLAIN_PATH.fullmatch(folder) else "/tmp"
        with tempfile.TemporaryDirectory(prefix="cukiln-cc-", dir=folder) as scratch:
            headers, libraries = self._compile_in(scratch, remapping.flags)
        found = tracker.inputs(headers, libraries)
        if tracker.uses_its_path and remapping.flags != Remapping(unit, True).flags:
            self.ran = None
            raise CannotCache(CcReason.UNTRACKED_INPUT, "a computed include uses `__FILE__`")
        if found.files[unit.roots.portable(command.source)] != unit.source_digest:
            raise CannotCache(CcReason.FILE_CHANGED, command.source)
        if not all(each.is_unchanged() for each in (unit.own, *unit.tools.values())):
            raise CannotCache(CcReason.FILE_CHANGED, "the compiler")
        places = remapping.places_that_show(found.files, tracker.absolute_names)
        names = [*places, *self._circumstances_of_messages()]
        found.circumstances.update((name, inputs.circumstance(unit, name)) for name in names)
        return Tracked(found, [*map(unit.roots.portable, self._callers_dependencies())])

    def _compile_in(self, scratch: str, prefix_maps: list[str]) -> tuple[list[str], list[str]]:
        """Gives the headers and the libraries that were read."""
        unit, command = self._unit, self._unit.command
        headers, libraries = f"{scratch}/headers.d", f"{scratch}/libraries.d"
        added, variables = [*prefix_maps], {"TMPDIR": scratch}
        if inputs.shows_colors(unit) and unit.call.environment.get("GCC_COLORS") != "":
            added.append("-fdiagnostics-color=always")  # the caller's own flags come later, and win
        if command.is_nvcc:
            # nvcc's own list leaves out what its generated code includes. These add every pass.
            added = [f"-Xcompiler={flag}" for flag in added]
            variables |= {"SUNPRO_DEPENDENCIES": f"{headers} all"}
            variables |= {"CC_PRINT_HEADERS": "1", "CC_PRINT_HEADERS_FILE": headers}
        elif not command.dependency_flag:
            added += ["-MD", "-MF", headers]
        added += [f"-Wl,--dependency-file={libraries}"] * command.links
        read_ahead = functools.partial(self._read_ahead, headers)
        program, *given = unit.call.command
        with self._listing_system_headers(headers):
            ran = self._caller.compile([program, *added, *given], variables, read_ahead)
            if ran.status:
                self.failed = ran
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
        """Lists the system headers in `path` while the block compiles, if the call has -MMD.

        A compile writes only one list, so under -MMD a preprocessor beside it writes ours.
        """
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

    def _read_ahead(self, listing: str) -> None:
        """Reads the headers that are listed so far, so that the build need not wait for that."""
        with contextlib.suppress(CannotCache, OSError):
            if (size := os.path.getsize(listing)) > self._listed_bytes:
                self._listed_bytes = size
                for path in map(self._unit.call.absolute, read_prerequisites(listing)):
                    self._unit.digest_of(path, found := require_ordinary_file(path))
                    directives_in(path, found)

    def _circumstances_of_messages(self) -> Iterator[str]:
        assert self.ran
        if messages := self.ran.stdout + self.ran.stderr:
            yield from (*OF_MESSAGES, inputs.TERMINAL)
        if os.fsencode(os.path.basename(self._unit.command.output)) in messages:
            yield inputs.OUTPUT

    def _callers_dependencies(self) -> list[str]:
        path = self._unit.command.dependency_file
        return read_prerequisites(self._unit.call.absolute(path)) if path else []
