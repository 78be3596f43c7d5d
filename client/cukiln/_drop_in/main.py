"""Serves what it understands from the cache, and gives all else to the real tileiras untouched."""

import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from cukiln._attempt import Served
from cukiln._bytecode import BytecodeCompile
from cukiln._drop_in.command_line import Command, NotUnderstood, parse
from cukiln._session import Session
from cukiln._settings import read_settings
from cukiln._toolchains import Wish
from cukiln_core.errors import CacheError, Error
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import TILE_IR_MAGIC
from cukiln_core.toolchains import Toolchain
from cukiln_worker.compilers.toolkit import find_toolkit

# With no real assembler, a network fault is waited out: it must not look like a failed probe.
OUTAGE_SECONDS = 20
_QUESTIONS = {"--version": "assembler_version", "--list-versions": "listed_versions"}
# After the magic number and the version: a section of functions whose one byte counts none.
_NO_FUNCTIONS = b"\x82\x01"


def main() -> NoReturn:
    # Frontends parse our standard error, so a fault of the cache is only counted.
    logging.getLogger("cukiln").disabled = True
    try:
        sys.exit(_run(sys.argv[1:]))
    except (Error, OSError) as error:
        sys.exit(f"cukiln-tileiras: {error}")


def _run(arguments: list[str]) -> int:
    session = Session(read_settings())
    if arguments in (["--version"], ["--list-versions"], ["--help"]):
        _become_the_real_one(arguments, session, counted=False)
        return _answer(arguments[0], session)
    try:
        command = parse(arguments)
        bytecode = _read_input(command)
    except NotUnderstood as why:
        _become_the_real_one(arguments, session, counted=True)
        print(f"cukiln-tileiras: {why}, and this machine has no tileiras", file=sys.stderr)
        return 2
    try:
        entry = _patiently(command, bytecode, session).answer.cubin
    except Failure as failure:
        sys.stderr.write(failure.log)
        code = failure.exit_code or 1
        return code if code > 0 else 128 - code
    except CacheError:
        if not bytecode[12:].startswith(_NO_FUNCTIONS):
            raise
        _become_the_real_one(arguments, session, counted=False)
        Path(command.output).touch()
        return int(f"{bytecode[8]}.{bytecode[9]}" not in _farm(session).listed_versions.split())
    try:
        if command.remarks_file:
            Path(command.remarks_file).write_bytes(json.loads(entry.extras)["remarks"].encode())
        Path(command.output).write_bytes(entry.cubin)
    except (OSError, ValueError):  # it cannot be written, or this assembler makes no remarks
        _become_the_real_one(arguments, session, counted=False)
        raise Error(f"cannot write {command.output} or its remarks") from None
    sys.stderr.write(entry.log)
    return 0


def _read_input(command: Command) -> bytes:
    try:
        # Only a regular file can be read a second time, by the real assembler.
        bytecode = Path(command.input).read_bytes() if os.path.isfile(command.input) else b""
    except OSError:
        bytecode = b""
    if not bytecode.startswith(TILE_IR_MAGIC):
        raise NotUnderstood(f"{command.input} is not a readable file of Tile IR bytecode")
    return bytecode


def _patiently(command: Command, bytecode: bytes, session: Session) -> Served:
    job = BytecodeCompile(session, bytecode, command.target, command.mode, command.memcheck)
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return job.run()
        except CacheError as fault:
            is_passing = fault.reason in (Reason.SERVER_AWAY, Reason.BAD_REPLY)
            if not is_passing or job.attempt.own or time.monotonic() > deadline:
                raise
            if bytecode[12:].startswith(_NO_FUNCTIONS) and _remembers_the_farm(session):
                raise
        time.sleep(0.5)


def _answer(question: str, session: Session) -> int:
    if question in _QUESTIONS:
        sys.stdout.write(getattr(_farm(session), _QUESTIONS[question]))
    else:
        print("usage: cukiln-tileiras INPUT -o OUTPUT --gpu-name sm_XX [tileiras's other flags]")
        print("Compiles Tile IR through the cuKiln server at $CUKILN_URL.")
    return 0


def _farm(session: Session) -> Toolchain:
    deadline = time.monotonic() + OUTAGE_SECONDS
    while not _remembers_the_farm(session) and time.monotonic() < deadline:
        time.sleep(0.5)
    return session.parts.toolchains.of_farm(Wish(), None, insist=True)


def _remembers_the_farm(session: Session) -> bool:
    try:
        return bool(session.parts.toolchains.of_farm(Wish(), None, insist=True))
    except CacheError:
        return False


def _become_the_real_one(arguments: list[str], session: Session, counted: bool) -> None:
    """Returns only if this machine has none."""
    if not (toolkit := find_toolkit()):
        return
    if counted:
        session.tally.count("fallback", Reason.UNKNOWN_FLAG)
    session.close()
    environment = toolkit.environment()
    os.execve(toolkit.program, [toolkit.program, *arguments], environment)
