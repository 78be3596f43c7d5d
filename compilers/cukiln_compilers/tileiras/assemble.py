"""Runs the real assembler."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from cukiln_compilers.cubin import is_whole_cubin
from cukiln_compilers.framework import IsCancelled
from cukiln_compilers.processes import Assembled, run_process
from cukiln_compilers.toolkit import Toolkit
from cukiln_core.replies import Failure
from cukiln_core.toolchains import version_numbers
from cukiln_core.values import Json, canonical_json

PROBE_SECONDS = 60

_makes_remarks: dict[str, bool] = {}  # by fingerprint


def assemble(
    toolkit: Toolkit,
    bytecode: bytes,
    flags: Sequence[str],
    timeout: float | None = None,
    with_remarks: bool | None = None,
    is_cancelled: IsCancelled | None = None,
) -> Assembled:
    """Raises Failure unless the assembler exits 0 and leaves a whole cubin.

    An OSError means that it could not be run, which says nothing of the bytecode.

    Remarks are always kept where the assembler makes them: they change neither the cubin nor the
    log, and a later request for the same cubin may want them. `with_remarks` spares asking it.
    """
    with_remarks = makes_remarks(toolkit) if with_remarks is None else with_remarks
    assembled = assemble_unchecked(toolkit, bytecode, flags, timeout, with_remarks, is_cancelled)
    if not is_whole_cubin(assembled.cubin):
        size = len(assembled.cubin)
        raise Failure("assembler", f"tileiras exited 0 but left no whole cubin ({size} bytes)", 0)
    return assembled


def assemble_unchecked(
    toolkit: Toolkit,
    bytecode: bytes,
    flags: Sequence[str],
    timeout: float | None,
    with_remarks: bool = False,
    is_cancelled: IsCancelled | None = None,
) -> Assembled:
    with tempfile.TemporaryDirectory(prefix="cukiln-") as folder:
        source, output, remarks = (Path(folder, name) for name in ("in", "out.cubin", "remarks"))
        source.write_bytes(bytecode)
        arguments = [str(source), "-o", str(output)]
        if with_remarks:
            arguments += [
                "--remark-format=yaml",
                "--remarks=all",
                f"--remarks-output-file={remarks}",
            ]
        ran = _run(toolkit, [*arguments, *flags], timeout, is_cancelled, TMPDIR=folder)
        if ran.returncode != 0:
            raise Failure("assembler", ran.stderr, ran.returncode)
        cubin, said = (path.read_bytes() if path.exists() else b"" for path in (output, remarks))
    extras = canonical_json({"remarks": said.decode(errors="replace")}) if with_remarks else b""
    return Assembled(cubin, ran.stderr, extras)


def describe_assembler(toolkit: Toolkit) -> dict[str, Json]:
    """Gives the assembler's members of a Toolchain."""
    listed = ask(toolkit, "--list-versions")
    return {
        "assembler_version": ask(toolkit, "--version"),
        "bytecode_version": max(listed.split(), key=version_numbers, default=""),
        "targets": re.findall(r"=(sm_\w+)", ask(toolkit, "--help")),
        "listed_versions": listed,
        "host": os.uname().machine,
    }


def makes_remarks(toolkit: Toolkit) -> bool:
    if (fingerprint := toolkit.fingerprint()) not in _makes_remarks or toolkit.picker:
        _makes_remarks[fingerprint] = "--remarks-output-file" in ask(toolkit, "--help")
    return _makes_remarks[fingerprint]


def ask(toolkit: Toolkit, flag: str) -> str:
    return _run(toolkit, [flag], PROBE_SECONDS).stdout


def _run(
    toolkit: Toolkit,
    arguments: list[str],
    timeout: float | None,
    is_cancelled: IsCancelled | None = None,
    **variables: str,
) -> subprocess.CompletedProcess[str]:
    command, environment = [toolkit.program, *arguments], toolkit.environment() | variables
    try:
        ran = run_process(command, timeout, is_cancelled, env=environment)
    except subprocess.TimeoutExpired:
        raise Failure("timeout", f"tileiras ran for more than {timeout} s") from None
    output, errors = (stream.decode(errors="replace") for stream in (ran.stdout, ran.stderr))
    return subprocess.CompletedProcess(command, ran.returncode, output, errors)


def with_real_paths(log: str, real_paths: Mapping[str, str]) -> str:
    for name, path in real_paths.items():
        log = log.replace(_quoted(name), f'"{path}"')
    return log


def _quoted(path: str) -> str:
    """Quotes a path as MLIR does, in hex for the quote and for all but printable ASCII."""
    plain = set(range(32, 127)) - {ord('"')}
    escaped = (chr(b) if b in plain else f"\\{b:02X}" for b in path.replace("\\", "\\\\").encode())
    return f'"{"".join(escaped)}"'
