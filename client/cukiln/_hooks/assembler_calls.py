"""Serves a cuda-tile release that the adapter does not know, by answering its calls to tileiras."""

import contextlib
import os
import subprocess
from typing import TYPE_CHECKING, Any

from cukiln import _log
from cukiln._compile.served import Served
from cukiln._hooks.shared_boundary import boundary_for, close_boundary
from cukiln._run_log import Work
from cukiln._settings import Settings
from cukiln_compilers.cutile.adapter import other_releases, versions
from cukiln_compilers.paths import FileNames
from cukiln_compilers.tileiras import command_line, install
from cukiln_compilers.toolkit import is_run_replaced
from cukiln_core.errors import CacheError
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly

if TYPE_CHECKING:
    from cukiln._compile.session import Session

LACKS = "the source route, modes, bounds checks, parallel autotuning and Client.compile"
_USUAL_OPTIONS = {"check": True, "capture_output": True}

_Ran = subprocess.CompletedProcess[bytes]


class AssemblerCalls:
    def __init__(self, settings: Settings) -> None:
        """Raises CacheError if this release does not start its assembler as others do."""
        if not other_releases.can_be_hooked():
            detail = f"{versions.why_unsupported()}, which starts tileiras in a new way"
            raise CacheError(Reason.UNKNOWN_FRONTEND, detail)
        self._boundary, self._has_spoken = boundary_for(settings), False
        self._boundary.hash_ahead(install.find_toolkit)
        with contextlib.ExitStack() as undo:
            undo.callback(close_boundary, settings)
            other_releases.divert_assembler(self._run, undo)
            other_releases.rename_files(self._file_names, undo)
            self.close = undo.pop_all().close

    def _file_names(self) -> FileNames | None:
        return self._boundary.run(lambda session: session.file_names(), lambda: None)

    def _run(self, words: Any, *positional: Any, **options: Any) -> Any:
        def by_stock() -> Any:
            return subprocess.run(words, *positional, **options)

        if positional or not (isinstance(words, list) and str(words[0]).endswith("/tileiras")):
            return by_stock()
        # Probes too, since they decide the version of the bytecode.
        words = [install.named_program() or words[0], *words[1:]]
        ran = self._boundary.run(lambda session: self._serve(session, words, options), lambda: None)
        if isinstance(ran, Exception):
            raise ran
        return ran or by_stock()

    def _serve(
        self, session: "Session", words: list[str], options: dict[str, Any]
    ) -> _Ran | Exception | None:
        """Gives what `subprocess.run` would return or raise, or None to have it run."""
        from cukiln._compile.bytecode import compile_bytecode, is_too_new, substitute_assembler
        from cukiln_compilers.tileiras.assemble import with_real_paths

        work = Work.begin("", "bytecode")
        try:
            if {k: v for k, v in options.items() if k not in ("env", "timeout")} != _USUAL_OPTIONS:
                raise command_line.NotUnderstood(f"cannot run it with {sorted(options)}")
            if is_run_replaced():
                raise command_line.NotUnderstood("the program has its own subprocess.run")
            command = command_line.parse(list(map(os.fspath, words[1:])))
            if command_line.is_probe(bytecode := command.read_input()):
                is_refused = is_too_new(bytecode, substitute_assembler(session))
                return subprocess.CalledProcessError(1, words, b"", b"") if is_refused else None
        except command_line.NotUnderstood as why:
            if "-o" in words:  # else it asks a question, such as --version
                _log.debug("leaving a call to the real tileiras: %s", why)
                self._boundary.count(Served.uncached(Reason.UNKNOWN_FLAG), work)
            return None
        self._say_what_is_lacking()
        environment, timeout = options.get("env") or os.environ, options.get("timeout")
        if install.is_drop_in(words[0]):
            toolkit = install.find_callers_toolkit()
        else:
            toolkit = (
                None if install.named_program() else install.toolkit_run_as(words[0], environment)
            )
        assembly = Assembly("", command.target, command.mode, command.memcheck)
        kernel, names = other_releases.kernel_name(command.input), other_releases.FILE_NAMES.get()
        try:
            served = compile_bytecode(session, bytecode, assembly, toolkit, kernel, timeout)
        except Failure as failure:
            if failure.kind == "timeout":
                return subprocess.TimeoutExpired(words, timeout or 0)
            log = with_real_paths(failure.log, names.real_paths if names else {})
            return subprocess.CalledProcessError(failure.exit_code or 1, words, b"", log.encode())
        entry = served.cached.cubin
        command.write_output(entry.cubin, entry.extras)
        self._boundary.count(served.because(Reason.UNKNOWN_FRONTEND), work._replace(kernel=kernel))
        return subprocess.CompletedProcess(words, 0, b"", entry.log.encode())

    def _say_what_is_lacking(self) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            _log.warn(
                f"cuda-tile {versions.frontend_version()} is cached at the assembler; "
                f"{LACKS} need {versions.NEWEST}"
            )
