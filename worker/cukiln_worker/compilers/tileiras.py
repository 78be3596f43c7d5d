"""Runs the real assembler."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cukiln_core.cubin import is_whole_cubin
from cukiln_core.replies import Failure
from cukiln_core.toolchains import CHECKS_VERSION, Toolchain
from cukiln_worker.compilers.cutile import versions
from cukiln_worker.compilers.toolkit import Toolkit

# These would lead tileiras to companions other than those in its identity.
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
_PROBE_SECONDS = 60


class Assembled(NamedTuple):
    cubin: bytes
    log: str


def assemble(
    toolkit: Toolkit, bytecode: bytes, flags: Sequence[str], timeout: float | None = None
) -> Assembled:
    """Raises Failure unless the assembler exits 0 and leaves a whole cubin."""
    assembled = _assemble_unchecked(toolkit, bytecode, flags, timeout)
    if not is_whole_cubin(assembled.cubin):
        size = len(assembled.cubin)
        raise Failure("assembler", f"tileiras exited 0 but left no whole cubin ({size} bytes)", 0)
    return assembled


def describe_toolchain(toolkit: Toolkit, identity: str) -> Toolchain:
    """Questions the assembler. Raises Failure if it does not work."""
    return Toolchain(
        frontend=versions.frontend_version(),
        python=versions.python_version(),
        assembler=identity,
        assembler_version=_run(toolkit, ["--version"], _PROBE_SECONDS).stdout,
        bytecode_version=_newest_bytecode_version(toolkit),
        targets=re.findall(r"=(sm_\w+)", _run(toolkit, ["--help"], _PROBE_SECONDS).stdout),
        checks_version=CHECKS_VERSION,
    )


def _newest_bytecode_version(toolkit: Toolkit) -> str:
    # cuda-tile's own method, so that both arrive at one version.
    for version, empty_module in versions.empty_modules():
        try:
            _assemble_unchecked(toolkit, empty_module, ["--gpu-name", "sm_120"], _PROBE_SECONDS)
        except Failure as failure:
            last_failure = failure
        else:
            return version
    raise last_failure


def _assemble_unchecked(
    toolkit: Toolkit, bytecode: bytes, flags: Sequence[str], timeout: float | None
) -> Assembled:
    with tempfile.TemporaryDirectory(prefix="cukiln-") as folder:
        source, output = Path(folder, "kernel.bytecode"), Path(folder, "kernel.cubin")
        source.write_bytes(bytecode)
        output.touch()
        ran = _run(toolkit, [str(source), "-o", str(output), *flags], timeout, TMPDIR=folder)
        if ran.returncode != 0:
            raise Failure("assembler", ran.stderr, ran.returncode)
        return Assembled(output.read_bytes() if output.exists() else b"", ran.stderr)


def _run(
    toolkit: Toolkit, arguments: list[str], timeout: float | None, **variables: str
) -> subprocess.CompletedProcess[str]:
    environment = {
        name: text for name, text in os.environ.items() if name not in _TOOLKIT_VARIABLES
    }
    if toolkit.cuda_home:
        environment["CUDA_HOME"] = toolkit.cuda_home
    try:
        return subprocess.run(
            [toolkit.program, *arguments],
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise Failure("timeout", f"tileiras ran for more than {timeout} s") from None
    except OSError as error:
        raise Failure("assembler", f"tileiras could not be started: {error}") from error
