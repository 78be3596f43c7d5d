"""Points Helion at our plug-in, if tuning is shared and the program has chosen no cache itself."""

import contextlib
import os

import helion

from cukiln_compilers.files import status
from cukiln_compilers.framework import Cache
from cukiln_compilers.helion.compiler import HELION
from cukiln_compilers.inductor.entries import Entries
from cukiln_compilers.options import CompileOptions
from cukiln_compilers.toolkit import Toolkit
from cukiln_core import log

_CACHE_VARIABLE, _BACKEND_VARIABLE = "HELION_AUTOTUNE_CACHE", "HELION_REMOTE_CACHE_BACKEND"
_BACKEND = f"{__package__}.backend.Backend"
# Its keys hold the code of Helion, PyTorch and Triton.
_STRICT_CACHE = "StrictRemoteAutotuneCache"

attached: list[Entries] = []


def attach(cache: Cache, _: CompileOptions, undo: contextlib.ExitStack) -> None:
    if cache.tuning == "off":
        return
    package = os.path.dirname(str(helion.__file__))
    plug_in = os.path.join(package, "autotuner", "remote_cache.py")
    ours = {_CACHE_VARIABLE: _STRICT_CACHE, _BACKEND_VARIABLE: _BACKEND}
    if chosen := [name for name, text in ours.items() if os.environ.get(name, text) != text]:
        log.warn(f"{chosen[0]} is set, so Helion's tuning is not shared")
    elif not status(plug_in):
        log.warn("this Helion has no plug-in for a remote cache, so its tuning is not shared")
    else:
        attached.append(Entries(cache, HELION, Toolkit(package, [plug_in])))
        undo.callback(attached.clear)
        for name in ours.keys() - os.environ.keys():
            os.environ[name] = ours[name]
            undo.callback(os.environ.pop, name, None)
