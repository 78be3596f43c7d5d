"""What `cukiln doctor` says of this machine's nvcc, gcc and clang."""

import os

from cukiln_compilers.cc.shims import compilers_on_path, make_shim_folder
from cukiln_compilers.diagnosis import Diagnosis, Farm

_TOPIC = "C and C++"


def diagnose(farm: Farm) -> Diagnosis:
    found = {name for names in compilers_on_path(os.environ).values() for name in names}
    if not (usual := sorted(found & {"nvcc", "gcc", "clang"})):
        return Diagnosis(_TOPIC, "no nvcc, gcc or clang is on PATH")
    if not make_shim_folder(os.environ):
        fix = "set CUKILN_SHIM_DIR to a folder of your own, from which programs may run"
        return Diagnosis(_TOPIC, "there is no folder for the shims, so nothing is cached", fix)
    shared = "shares what it compiles" if farm.uploads else "gets hits, and shares nothing"
    return Diagnosis(_TOPIC, f"{', '.join(usual)}; this client {shared}")
