"""Serves what it understands from the cache, and gives all else to the real tileiras untouched."""

import os
import sys
from typing import NoReturn

from cukiln._compile.boundary import Boundary
from cukiln._compile.bytecode import compile_bytecode, is_too_new, substitute_assembler
from cukiln._compile.selection import Selector
from cukiln._compile.served import Served
from cukiln._compile.session import Session
from cukiln._drop_in.shared_budget import sharing_the_budget
from cukiln._lookups import Fault
from cukiln._retries import retry
from cukiln._run_log import Work
from cukiln._settings import read_settings
from cukiln_compilers.tileiras.command_line import Command, NotUnderstood, is_probe, parse
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_compilers.tileiras.install import find_callers_toolkit
from cukiln_core.errors import CacheError, Error
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import Assembly
from cukiln_core.toolchains import Toolchain

# With no real assembler, a network fault is waited out: it must not look like a failed probe.
OUTAGE_SECONDS, _PAUSE_SECONDS = 20, 0.5
_PASSING = (Reason.SERVER_AWAY, Reason.BAD_REPLY)
_SELECTOR = Selector(ASSEMBLER)
_WORK = Work.begin("", "bytecode")  # a process has one
_QUESTIONS = {"--version": "assembler_version", "--list-versions": "listed_versions"}


def main() -> NoReturn:
    try:
        # Frontends parse our standard error, so a fault of the cache is only counted.
        # A process with one kernel has nothing to prefetch.
        settings = read_settings()._replace(warns=False, prefetches=False)
        arguments, boundary = sys.argv[1:], Boundary(settings)

        def by_stock() -> int:
            _become_the_real_one(arguments, boundary, Reason.INTERNAL_ERROR)
            raise FileNotFoundError("this machine has no tileiras")

        status = boundary.run(lambda session: _run(arguments, boundary, session), by_stock)
        boundary.close()
        sys.stdout.flush()
        sys.stderr.flush()
    except (Error, OSError) as error:
        sys.exit(f"cukiln-tileiras: {error}")
    os._exit(status)  # Python's own teardown would add a tenth to a hit


def _run(arguments: list[str], boundary: Boundary, session: Session) -> int:
    if arguments in (["--version"], ["--list-versions"], ["--help"]):
        if not substitute_assembler(session):
            _become_the_real_one(arguments, boundary)
        return _describe(arguments[0], session)
    try:
        command = parse(arguments)
        bytecode = command.read_input()
    except NotUnderstood as why:
        _become_the_real_one(arguments, boundary, Reason.UNKNOWN_FLAG)
        print(f"cukiln-tileiras: {why}, and this machine has no tileiras", file=sys.stderr)
        return 2

    def answer_probe() -> int:
        _become_the_real_one(arguments, boundary)
        command._replace(remarks_file=None).write_output(b"", b"")
        known_versions = _toolchain(session).listed_versions.split()
        return 0 if f"{bytecode[8]}.{bytecode[9]}" in known_versions else 1

    if is_probe(bytecode) and is_too_new(bytecode, substitute_assembler(session)):
        return 1
    if is_probe(bytecode) and (session.cache.has_bundles_in_place or not session.remote.url):
        return answer_probe()
    try:
        served = _compile_with_retries(command, bytecode, session)
        entry = (served if is_probe(bytecode) else boundary.count(served, _WORK)).cached.final
    except Failure as failure:
        sys.stderr.write(failure.log)
        code = failure.exit_code or 1
        return code if code > 0 else 128 - code
    except CacheError:
        if not is_probe(bytecode):
            raise
        return answer_probe()
    try:
        command.write_output(entry.outputs["cubin"], entry.outputs["extras"])
    except (OSError, ValueError):
        _become_the_real_one(arguments, boundary)
        raise Error(f"cannot write {command.output} or its remarks") from None
    sys.stderr.write(entry.log)
    return 0


def _compile_with_retries(command: Command, bytecode: bytes, session: Session) -> Served:
    toolkit = find_callers_toolkit()
    assembly = Assembly("", command.target, command.mode, command.memcheck)

    def may_pass(error: Exception) -> bool:
        if toolkit or not (isinstance(error, CacheError) and error.reason in _PASSING):
            return False
        known = is_probe(bytecode) and session.toolchains.of_server(_SELECTOR, None, True)
        return not isinstance(known, Toolchain)

    def attempt() -> Served:
        return compile_bytecode(session, bytecode, assembly, toolkit)

    with sharing_the_budget(session):
        return retry(attempt, may_pass, seconds=OUTAGE_SECONDS, pause=_PAUSE_SECONDS)


def _describe(question: str, session: Session) -> int:
    if question in _QUESTIONS:
        sys.stdout.write(getattr(_toolchain(session), _QUESTIONS[question]))
    else:
        print("usage: cukiln-tileiras INPUT -o OUTPUT --gpu-name sm_XX [tileiras's other flags]")
        print("Compiles Tile IR through the cuKiln server at $CUKILN_URL.")
    return 0


def _toolchain(session: Session) -> Toolchain:
    """For a machine with no real assembler: a bundle's, or else the server's."""

    def ask() -> Toolchain:
        if isinstance(said := session.toolchains.without_own(_SELECTOR, True), Fault):
            raise said.as_error()
        return said

    def may_pass(error: Exception) -> bool:
        lasting = (Reason.NO_SERVER, Reason.OTHER_USERS_SERVER)
        return isinstance(error, CacheError) and error.reason not in lasting

    return retry(ask, may_pass, seconds=OUTAGE_SECONDS, pause=_PAUSE_SECONDS)


def _become_the_real_one(
    arguments: list[str], boundary: Boundary, reason: Reason | None = None
) -> None:
    """Returns only if this machine has none. With a `reason`, it is counted as a fallback."""
    if not (toolkit := find_callers_toolkit()):
        return
    if reason:
        boundary.count(Served.uncached(reason), _WORK)
    boundary.close()
    os.execve(toolkit.program, [toolkit.program, *arguments], toolkit.environment())
