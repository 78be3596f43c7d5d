"""What `cukiln doctor` says of this machine's nvcc, gcc and clang."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from cukiln_compilers.cc import gcc_arguments, nvcc_arguments
from cukiln_compilers.cc.caller import Call
from cukiln_compilers.cc.drivers import driver_of, locate
from cukiln_compilers.cc.shims import compilers_on_path, make_shim_folder
from cukiln_compilers.diagnosis import Diagnosis, Farm
from cukiln_core.errors import CannotCache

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


def usual_identities() -> Iterator[str]:
    """Yields the identity of each compiler on PATH or in CC and CXX, for each language.

    This is slow.
    """
    names = {name for names in compilers_on_path(os.environ).values() for name in names}
    names |= {*filter(None, map(os.environ.get, ("CC", "CXX")))}
    seen = set()
    for name, language in itertools.product(sorted(names), ("c", "c++", "cu")):
        call = Call([name, "-c", "-x", language, __file__, "-o", "unit.o"], "/", os.environ, False)
        with contextlib.suppress(CannotCache, OSError):
            call = call._replace(command=[program := locate(call, name), *call.command[1:]])
            parse = nvcc_arguments.parse if program.endswith("/nvcc") else gcc_arguments.parse
            toolkit = driver_of(program, parse(call)).toolkit
            if (fingerprint := toolkit.fingerprint()) not in seen:
                seen.add(fingerprint)
                yield toolkit.identity()
