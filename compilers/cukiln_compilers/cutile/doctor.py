"""What `cukiln doctor` says of cuda-tile, and of the workers that would serve it."""

import os

from cukiln_compilers.cutile.adapter import other_releases, versions
from cukiln_compilers.cutile.assembler_calls import LACKS
from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_compilers.tileiras.compiler import ASSEMBLER
from cukiln_core.toolchains import ANY


def diagnose_release() -> Diagnosis:
    release, best = versions.frontend_version(), versions.NEWEST
    if not versions.why_unsupported():
        return Diagnosis("cuda-tile", release)
    if other_releases.can_be_hooked():
        return Diagnosis("cuda-tile", f"{release} is cached at the assembler; {LACKS} need {best}")
    fix = f"upgrade cuKiln, or pip install cuda-tile=={best}"
    return Diagnosis(
        "cuda-tile", f"{release} starts tileiras in a way that cuKiln does not know", fix
    )


def diagnose_workers(farm: Farm) -> Diagnosis:
    offered = farm.offered
    toolkit = None if ASSEMBLER.stage in farm.stages_from_server else ASSEMBLER.find()
    uploads = bool(toolkit and farm.uploads)
    if not offered and uploads:
        return Diagnosis("workers", "none has joined, so this machine compiles and uploads")
    if not offered:
        return Diagnosis("workers", "none has joined", "run `cukiln worker`")
    ours, frontend = toolkit.identity() if toolkit else ANY, versions.frontend_version()
    if toolkit and not any(ours == each.assembler for each in offered):
        forecast = farm.install_forecast(ASSEMBLER.stage, toolkit, ASSEMBLER.packages)
        if forecast.is_coming:
            return Diagnosis(
                "workers", "one will install this machine's tileiras at the first compile"
            )
        packages = sorted((forecast.packages or {}).items())
        what = " ".join(f"{name}=={version}" for name, version in packages)
        what = what or f"FOLDER (a copy of {os.path.dirname(os.path.dirname(toolkit.files[0]))})"
        theirs = ", ".join(sorted({each.assembler_release for each in offered if each.assembler}))
        fix = f"on a worker's machine: cukiln toolchain add {what}"
        fix += f"; or here, to use theirs ({theirs}): export CUKILN_ASSEMBLER=server"
        seen = f"none has this machine's tileiras{forecast.obstacle}"
        if uploads and not forecast.has_failed:
            return Diagnosis("workers", f"{seen}, so it uploads. For a worker to build, {fix}")
        return Diagnosis("workers", seen, fix)
    if versions.why_unsupported():
        return Diagnosis("workers", "one fits this machine's tileiras")
    if not any(each.frontend == frontend and ours in (ANY, each.assembler) for each in offered):
        seen = f"none runs cuda-tile {frontend}, so the frontend runs here at every start"
        return Diagnosis("workers", seen, f"start a worker that has cuda-tile {frontend}")
    return Diagnosis("workers", "one fits this machine's cuda-tile and tileiras")
