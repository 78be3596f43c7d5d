"""Acts as tileiras: serves what it understands, and gives all else to the real one untouched."""

import os
import sys
from collections.abc import Callable
from enum import StrEnum

from cukiln_compilers.framework import Cache, Served, Work
from cukiln_compilers.tileiras import TileirasReason
from cukiln_compilers.tileiras.command_line import Command, NotUnderstood, is_probe, parse
from cukiln_compilers.tileiras.compilation import SELECTOR, BytecodeCompilation, is_too_new
from cukiln_compilers.tileiras.install import find_callers_toolkit
from cukiln_core.errors import CacheError, Error, Fault, Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly
from cukiln_core.retries import retry
from cukiln_core.toolchains import Toolchain

# With no real assembler, a network fault is waited out: it must not look like a failed probe.
OUTAGE_SECONDS, _PAUSE_SECONDS = 20, 0.5
_TRANSIENT = (Reason.SERVER_AWAY, Reason.BAD_REPLY)
_PERMANENT = (Reason.NO_SERVER, Reason.OTHER_USERS_SERVER)
_QUESTIONS = {"--version": "assembler_version", "--list-versions": "listed_versions"}


class DropIn:
    def __init__(self, cache: Cache, arguments: list[str], before_exec: Callable[[], None]) -> None:
        self._cache, self._arguments, self._before_exec = cache, arguments, before_exec
        self._work = Work.begin("", "bytecode")

    def run(self) -> int:
        """Gives the exit status, unless this process becomes the real tileiras."""

        def by_stock() -> int:
            self._become_the_real_one(Reason.INTERNAL_ERROR)
            raise FileNotFoundError("this machine has no tileiras")

        is_question = self._arguments in (["--version"], ["--list-versions"], ["--help"])
        return self._cache.guard(self._describe if is_question else self._assemble, by_stock)

    def _describe(self) -> int:
        if not self._cache.substitute(SELECTOR):
            self._become_the_real_one()
        if member := _QUESTIONS.get(self._arguments[0]):
            sys.stdout.write(getattr(self._toolchain(), member))
        else:
            print(
                "usage: cukiln-tileiras INPUT -o OUTPUT --gpu-name sm_XX [tileiras's other flags]"
            )
            print("Compiles Tile IR through the cuKiln server at $CUKILN_URL.")
        return 0

    def _assemble(self) -> int:
        try:
            command = parse(self._arguments)
            bytecode = command.read_input()
        except NotUnderstood as why:
            self._become_the_real_one(TileirasReason.UNKNOWN_FLAG)
            print(f"cukiln-tileiras: {why}, and this machine has no tileiras", file=sys.stderr)
            return 2
        if is_probe(bytecode) and is_too_new(bytecode, self._cache.substitute(SELECTOR)):
            return 1
        if is_probe(bytecode) and self._cache.is_offline:
            return self._answer_probe(command, bytecode)
        try:
            served = self._serve(command, bytecode)
        except Failure as failure:
            if not is_probe(bytecode):
                self._cache.count_failure(self._work, None, failure)
            sys.stderr.write(failure.log)
            code = failure.exit_code or 1
            return code if code > 0 else 128 - code
        except CacheError as error:
            if not is_probe(bytecode):
                self._cache.count_failure(self._work, None, error)
                raise
            return self._answer_probe(command, bytecode)
        if not is_probe(bytecode):
            self._cache.count(served, self._work)
        try:
            command.write_output(served.outputs["cubin"], served.outputs["extras"])
        except (OSError, ValueError):
            self._become_the_real_one()
            raise Error(f"cannot write {command.output} or its remarks") from None
        sys.stderr.write(served.log)
        return 0

    def _serve(self, command: Command, bytecode: bytes) -> Served:
        toolkit = find_callers_toolkit()
        assembly = Assembly("", command.target, command.mode, command.memcheck)

        def is_transient(error: Exception) -> bool:
            if toolkit or not (isinstance(error, CacheError) and error.reason in _TRANSIENT):
                return False
            return not (is_probe(bytecode) and isinstance(self._cache.offered(SELECTOR), Toolchain))

        def serve() -> Served:
            return self._cache.serve(BytecodeCompilation(bytecode, assembly, toolkit))

        return retry(serve, is_transient, seconds=OUTAGE_SECONDS, pause=_PAUSE_SECONDS)

    def _answer_probe(self, command: Command, bytecode: bytes) -> int:
        """Answers a probe without compiling.

        A frontend assembles an empty module to learn whether its version is known.
        """
        self._become_the_real_one()
        command._replace(remarks_file=None).write_output(b"", b"")
        known_versions = self._toolchain().listed_versions.split()
        return 0 if f"{bytecode[8]}.{bytecode[9]}" in known_versions else 1

    def _toolchain(self) -> Toolchain:
        def ask() -> Toolchain:
            if isinstance(said := self._cache.offered(SELECTOR), Fault):
                raise said.as_error()
            return said

        def is_transient(error: Exception) -> bool:
            return isinstance(error, CacheError) and error.reason not in _PERMANENT

        return retry(ask, is_transient, seconds=OUTAGE_SECONDS, pause=_PAUSE_SECONDS)

    def _become_the_real_one(self, reason: StrEnum | None = None) -> None:
        """Returns only if this machine has none. With a `reason`, it is counted as a fallback."""
        if not (toolkit := find_callers_toolkit()):
            return
        if reason:
            self._cache.count(Served.by_stock(reason), self._work)
        self._before_exec()
        os.execve(toolkit.program, [toolkit.program, *self._arguments], toolkit.environment())
