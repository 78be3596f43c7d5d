"""What `cukiln doctor` says of the workers that would serve Triton."""

import sys
from collections.abc import Sequence

from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.packages import packages_of
from cukiln_compilers.triton.install import SUPPORTED, find_triton, version_of


def diagnose_workers(farm: Farm, stage: str, allowed: Sequence[str]) -> Diagnosis:
    if not (toolkit := find_triton()):
        seen, fix = "it is not a release that cuKiln knows", f"use one of {', '.join(SUPPORTED)}"
    elif toolkit.identity() in (each.compilers.get(stage) for each in farm.offered):
        return Diagnosis("Triton", f"a worker has this machine's {version_of(toolkit.program)}")
    elif (packages := packages_of(toolkit, allowed)) and farm.installs:
        return Diagnosis("Triton", "a worker will install this machine's at the first compile")
    elif farm.uploads:
        return Diagnosis("Triton", "no worker has this machine's, so it compiles here and uploads")
    else:
        what = f"triton=={packages['triton']}" if packages else "FOLDER (a copy of this venv)"
        python = ".".join(map(str, sys.version_info[:2]))
        seen = "no worker has this machine's"
        fix = f"on a worker with Python {python}: cukiln toolchain add {what}"
    if farm.is_named:
        return Diagnosis("Triton", seen, fix)
    return Diagnosis("Triton", f"{seen}, so it compiles here. To share: {fix}")
