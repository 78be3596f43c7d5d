"""Asks an assembler what it can do, beside this cuda-tile."""

import os
import re

from cukiln_core.replies import Failure
from cukiln_core.toolchains import Toolchain
from cukiln_worker.compilers.cutile import releases, versions
from cukiln_worker.compilers.tileiras import PROBE_SECONDS, ask, assemble_unchecked
from cukiln_worker.compilers.toolkit import Toolkit


def describe_toolchain(toolkit: Toolkit, identity: str) -> Toolchain:
    """Raises Failure if the assembler does not work."""
    return Toolchain(
        frontend=versions.frontend_version(),
        python=versions.python_version(),
        assembler=identity,
        assembler_version=ask(toolkit, "--version"),
        bytecode_version=_newest_bytecode_version(toolkit),
        targets=re.findall(r"=(sm_\w+)", ask(toolkit, "--help")),
        checks_version=releases.checks_version(),
        listed_versions=ask(toolkit, "--list-versions"),
        host=os.uname().machine,
    )


def _newest_bytecode_version(toolkit: Toolkit) -> str:
    # cuda-tile's own method, so that both arrive at one version.
    for version, empty_module in versions.empty_modules():
        try:
            assemble_unchecked(toolkit, empty_module, ["--gpu-name", "sm_120"], PROBE_SECONDS)
        except Failure as failure:
            if (failure.exit_code or 0) <= 0:  # killed or timed out, which is no answer
                raise
            last_failure = failure
        else:
            return version
    raise last_failure
