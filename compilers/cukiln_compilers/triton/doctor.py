"""What `cukiln doctor` says of the workers that would serve Triton."""

from collections.abc import Sequence

from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.packages import packages_of, wheel_tags_of
from cukiln_compilers.triton.install import SUPPORTED, find_triton, version_of
from cukiln_core.wheel_tags import describe, own_tag


def diagnose_workers(farm: Farm, stage: str, allowed: Sequence[str]) -> Diagnosis:
    if not (toolkit := find_triton()):
        seen, fix = "it is not a release that cuKiln knows", f"use one of {', '.join(SUPPORTED)}"
    elif toolkit.identity() in (each.compilers.get(stage) for each in farm.offered):
        return Diagnosis("Triton", f"a worker has this machine's {version_of(toolkit.program)}")
    else:
        packages, tags = packages_of(toolkit, allowed), wheel_tags_of(toolkit, allowed)
        if packages and farm.installs(tags):
            return Diagnosis("Triton", "a worker will install this machine's at the first compile")
        what = f"triton=={packages['triton']}" if packages else "FOLDER (a copy of this venv)"
        seen = "no worker has this machine's"
        if packages and farm.installers:
            seen += f", and its wheel is not for their {describe(farm.installers)}"
        fix = f"on a worker with {describe(tags or [own_tag()])}: cukiln toolchain add {what}"
        if farm.uploads:
            return Diagnosis("Triton", f"{seen}, so it uploads. For a worker to build, {fix}")
    if farm.is_named:
        return Diagnosis("Triton", seen, fix)
    return Diagnosis("Triton", f"{seen}, so it compiles here. To share: {fix}")
