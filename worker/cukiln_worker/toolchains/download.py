"""Fetches a compiler's wheels with pip, from whatever index pip is set up to use here."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from cukiln_compilers.framework import IsCancelled
from cukiln_compilers.processes import run_process
from cukiln_worker.toolchains.folder import CannotAdd
from cukiln_worker.toolchains.pip_settings import pip_environment

_SECONDS = 900
# Wheels only, and nothing that they name, so that no package's code runs.
_FLAGS = (
    *("--only-binary=:all:", "--no-deps", "--no-compile", "--no-cache-dir", "--no-input"),
    *("--quiet", "--disable-pip-version-check", "--no-warn-conflicts"),
)


def download(
    requirements: Sequence[str], staging: Path, is_cancelled: IsCancelled | None = None
) -> Path:
    """Gives the folder that they are installed in. Raises CannotAdd."""
    target, pip = staging / "wheels", [sys.executable, "-P", "-m", "pip", "install"]
    command = [*pip, *_FLAGS, f"--target={target}", "--", *requirements]
    try:
        ran = run_process(
            command, _SECONDS, is_cancelled, env=pip_environment() | {"TMPDIR": str(staging)}
        )
    except subprocess.TimeoutExpired:
        raise CannotAdd(f"pip did not finish in {_SECONDS} s") from None
    if ran.returncode:
        lines = ran.stderr.decode(errors="replace").strip().splitlines() or [
            f"status {ran.returncode}"
        ]
        errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
        raise CannotAdd(f"pip: {(errors or lines)[-1]}")
    return target


def downloaded(staging: Path) -> str:
    """Gives the packages, each as NAME==VERSION."""
    found = (folder.stem.split("-", 1) for folder in sorted(staging.glob("wheels/*.dist-info")))
    return " ".join(f"{name.replace('_', '-')}=={version}" for name, version in found)
