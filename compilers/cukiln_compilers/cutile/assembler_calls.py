"""Serves a cuda-tile release that the adapter does not know, by answering its calls to tileiras."""

import contextlib
import os
import subprocess
from typing import Any

from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.adapter import other_releases, versions
from cukiln_compilers.framework import Cache, Served, Work
from cukiln_compilers.paths import FileNames
from cukiln_compilers.tileiras import TileirasReason, command_line, install
from cukiln_compilers.tileiras.assemble import with_real_paths
from cukiln_compilers.tileiras.compilation import SELECTOR, BytecodeCompilation, is_too_new
from cukiln_compilers.toolkit import is_run_replaced
from cukiln_core import log
from cukiln_core.errors import CacheError
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly

LACKS = "the source route, modes, bounds checks, parallel autotuning and Client.compile"
_USUAL_OPTIONS = {"check": True, "capture_output": True}

_Ran = subprocess.CompletedProcess[bytes]


class AssemblerCalls:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._has_spoken = cache, False

    def attach(self, undo: contextlib.ExitStack) -> None:
        """Raises CacheError if this release does not start its assembler as others do."""
        if not other_releases.can_be_hooked():
            detail = f"{versions.why_unsupported()}, which starts tileiras in a new way"
            raise CacheError(CutileReason.UNKNOWN_FRONTEND, detail)
        other_releases.divert_assembler(self._run, undo)
        other_releases.rename_files(self._file_names, undo)

    def _file_names(self) -> FileNames | None:
        return self._cache.guard(self._cache.file_names, lambda: None)

    def _run(self, words: Any, *positional: Any, **options: Any) -> Any:
        def by_stock() -> Any:
            return subprocess.run(words, *positional, **options)

        if positional or not (isinstance(words, list) and str(words[0]).endswith("/tileiras")):
            return by_stock()
        # Probes too, since they decide the version of the bytecode.
        words = [install.named_program() or words[0], *words[1:]]
        ran = self._cache.guard(lambda: self._serve(words, options), lambda: None)
        if isinstance(ran, Exception):
            raise ran
        return ran or by_stock()

    def _serve(self, words: list[str], options: dict[str, Any]) -> _Ran | Exception | None:
        """Gives what `subprocess.run` would return or raise, or None to have it run."""
        work = Work.begin("", "bytecode")
        try:
            if {k: v for k, v in options.items() if k not in ("env", "timeout")} != _USUAL_OPTIONS:
                raise command_line.NotUnderstood(f"cannot run it with {sorted(options)}")
            if is_run_replaced():
                raise command_line.NotUnderstood("the program has its own subprocess.run")
            command = command_line.parse(list(map(os.fspath, words[1:])))
            if command_line.is_probe(bytecode := command.read_input()):
                is_refused = is_too_new(bytecode, self._cache.substitute(SELECTOR))
                return subprocess.CalledProcessError(1, words, b"", b"") if is_refused else None
        except command_line.NotUnderstood as why:
            if "-o" in words:  # else it asks a question, such as --version
                log.debug("leaving a call to the real tileiras: %s", why)
                self._cache.count(Served.by_stock(TileirasReason.UNKNOWN_FLAG), work)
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
            served = self._cache.serve(
                BytecodeCompilation(bytecode, assembly, toolkit, kernel, timeout)
            )
        except CacheError as error:
            self._cache.count_failure(work._replace(kernel=kernel), assembly, error)
            raise
        except Failure as failure:
            self._cache.count_failure(work._replace(kernel=kernel), assembly, failure)
            if failure.kind == "timeout":
                return subprocess.TimeoutExpired(words, timeout or 0)
            said = with_real_paths(failure.log, names.real_paths if names else {})
            return subprocess.CalledProcessError(failure.exit_code or 1, words, b"", said.encode())
        command.write_output(served.outputs["cubin"], served.outputs["extras"])
        self._cache.count(
            served.because(CutileReason.UNKNOWN_FRONTEND), work._replace(kernel=kernel)
        )
        return subprocess.CompletedProcess(words, 0, b"", served.log.encode())

    def _say_what_is_lacking(self) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            log.warn(
                f"cuda-tile {versions.frontend_version()} is cached at the assembler; "
                f"{LACKS} need {versions.NEWEST}"
            )
