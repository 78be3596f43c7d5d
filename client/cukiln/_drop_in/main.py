"""Serves what it understands from the cache, and gives all else to the real tileiras untouched."""

import contextlib
import json
import os
import sys
import time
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
    try:
        # Frontends parse our standard error, so a fault of the cache is only counted.
        session = Session(read_settings()._replace(warns=False))
        status = _run(sys.argv[1:], session)
        session.close()
        sys.stdout.flush()
        sys.stderr.flush()
    except (Error, OSError) as error:
        sys.exit(f"cukiln-tileiras: {error}")
    os._exit(status)  # Python's own teardown would add a tenth to a hit


def _run(arguments: list[str], session: Session) -> int:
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
        _write(command.output, b"")
        return int(f"{bytecode[8]}.{bytecode[9]}" not in _farm(session).listed_versions.split())
    try:
        if command.remarks_file:
            _write(command.remarks_file, json.loads(entry.extras)["remarks"].encode())
        _write(command.output, entry.cubin)
    except (OSError, ValueError):  # it cannot be written, or this assembler makes no remarks
        _become_the_real_one(arguments, session, counted=False)
        raise Error(f"cannot write {command.output} or its remarks") from None
    sys.stderr.write(entry.log)
    return 0


def _write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


def _read_input(command: Command) -> bytes:
    bytecode = b""
    # Only a regular file can be read a second time, by the real assembler.
    if os.path.isfile(command.input):
        with contextlib.suppress(OSError), open(command.input, "rb") as file:
            bytecode = file.read()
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
        session.parts.tally.count("fallback", Reason.UNKNOWN_FLAG)
    session.close()
    environment = toolkit.environment()
    os.execve(toolkit.program, [toolkit.program, *arguments], environment)
