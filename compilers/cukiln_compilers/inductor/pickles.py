"""Puts PyTorch's pickle of a trace or a graph into an entry, and takes it out again."""

import os
import pickle
import re
import zlib
from typing import Any

from torch._inductor.runtime.cache_dir_utils import cache_dir, triton_cache_dir
from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key
from torch._inductor.triton_bundler import TritonBundle, TritonKernelArtifacts

from cukiln_compilers.framework import Served
from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.configs import DESCENT, searches_of
from cukiln_core.errors import CannotCache
from cukiln_core.limits import MAX_OUTPUT_BYTES, MIB

_MAX_PACKED_BYTES = MAX_OUTPUT_BYTES - MIB  # a trace has another output beside it
_QUICKEST = 1


def pack(content: bytes) -> bytes:
    if len(packed := zlib.compress(content, _QUICKEST)) > _MAX_PACKED_BYTES:
        raise CannotCache(InductorReason.TOO_LARGE, f"{len(packed) // MIB} MiB")
    return packed


def unpack(served: Served) -> tuple[Any, bytes]:
    """Gives the object, and its pickle. Anything may be raised if the entry is not sound."""
    content = zlib.decompress(served.outputs["pickle"])
    return pickle.loads(content), content


def require_no_local_files(graph: Any) -> None:
    """Raises CannotCache if a graph's code names Inductor's cache folder.

    A wrapper in C++ loads its cubins by their paths, for example.
    """
    code = re.sub(r"^\s*(#|//) .*", "", graph.source_code, flags=re.M)
    if f"{cache_dir()}{os.sep}" in code:
        raise CannotCache(InductorReason.LOCAL_FILES, cache_dir())


def with_only_cubins(bundle: Any) -> Any:
    """Gives the bundle with only the cubins that its kernels load.

    Inductor loads nothing else from a bundle, since cuKiln answers for Triton's own cache.
    """
    tuners = [tuner for tuner in bundle.static_autotuners if not _descends(tuner.kernel)]
    wanted = {
        (triton_hash_to_path_key(result.kernel.hash), f"{result.kernel.name}.cubin")
        for tuner in tuners
        for result in tuner.kernel.compile_results
    }
    kernels = {}
    for kernel in bundle.kernel_artifacts:
        if files := [f for f in kernel.artifacts if (kernel.kernel_hash, f.filename) in wanted]:
            place = kernel.kernel_hash, kernel.device
            kernels[place] = TritonKernelArtifacts(*place, files)
    return TritonBundle([*kernels.values()], tuners)


def _descends(kernel: Any) -> bool:
    """Says whether a kernel is tuned by coordinate descent.

    Loaded from a bundle, such a kernel would often ignore its best config and search again.
    """
    searches = searches_of(kernel.heuristic_type.name.lower(), kernel.inductor_meta)
    return DESCENT in searches


def no_cubins() -> Any:
    return TritonBundle([], [])


def write_cubins(graph: Any) -> None:
    """Writes a graph's cubins where Inductor loads them.

    Inductor would keep any that it finds there, which another ptxas may have made.
    """
    for kernel in graph._triton_bundle.kernel_artifacts if graph._triton_bundle else ():
        from cukiln_compilers.triton.kernel_files import replace_cubin

        folder = os.path.join(triton_cache_dir(kernel.device), kernel.kernel_hash)
        for file in kernel.artifacts:
            replace_cubin(folder, file.filename.removesuffix(".cubin"), file.payload)
