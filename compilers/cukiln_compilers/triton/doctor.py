"""What `cukiln doctor` says of the workers that would serve Triton."""

from collections.abc import Sequence

from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.triton.install import SUPPORTED, find_triton, version_of
from cukiln_core.wheel_tags import describe, own_tag


def diagnose_workers(farm: Farm, stage: str, allowed: Sequence[str]) -> Diagnosis:
    # PyTorch installs Triton, so a program may well have it and never use it.
    is_a_note = not farm.is_named
    if not (toolkit := find_triton()):
        seen, fix = "it is not a release that cuKiln knows", f"use one of {', '.join(SUPPORTED)}"
        return Diagnosis("Triton", seen, fix, is_a_note)
    if toolkit.identity() in (each.compilers.get(stage) for each in farm.offered):
        return Diagnosis("Triton", f"a worker has this machine's {version_of(toolkit.program)}")
    if (forecast := farm.install_forecast(stage, toolkit, allowed)).is_coming:
        return Diagnosis("Triton", "a worker will install this machine's at the first compile")
    packages, tags = forecast.packages, forecast.wheel_tags or [own_tag()]
    what = f"triton=={packages['triton']}" if packages else "FOLDER (a copy of this venv)"
    seen = f"no worker has this machine's{forecast.obstacle}"
    fix = f"on a worker with {describe(tags)}: cukiln toolchain add {what}"
    if forecast.has_failed:
        return Diagnosis("Triton", seen, fix)
    if farm.uploads:
        return Diagnosis("Triton", f"{seen}, so it uploads. For a worker to build, {fix}")
    return Diagnosis("Triton", f"{seen}, so it compiles here", fix, is_a_note)
