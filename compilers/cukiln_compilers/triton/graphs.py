"""What the key of a graph of torch.compile must hold of Triton. Each may raise CannotCache."""

import os
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.autotuner import Autotuner

from cukiln_compilers.files import Memo
from cukiln_compilers.triton import TritonReason, hook
from cukiln_compilers.triton.capture import Hooked, is_a_binary, keyed_options, keyed_variables
from cukiln_compilers.triton.frontend import Frontend, current_frontend, digest_of
from cukiln_compilers.triton.lowering import WARP_SIZE
from cukiln_compilers.triton.reach import Reach
from cukiln_core.errors import CannotCache

_ASSEMBLERS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


def describe_cubins(capability: int, inductors_ptxas: str) -> str:
    """Hashes all that decides the cubin of one of Inductor's kernels, except for the kernel.

    Inductor sets a variable to its own ptxas at its first compile, so that counts as unset.
    """
    if not hook.attached:
        raise CannotCache(TritonReason.UNKNOWN_TRITON, "cuKiln does not serve this Triton")
    hooked, knobs = Hooked(*hook.attached[0]), triton.knobs
    backend = CUDABackend(GPUTarget("cuda", capability, WARP_SIZE))
    hooked.require_unpatched(backend)
    own = hooked.require_imported(hooked.cache.own(hooked.selector))
    if vars(knobs.nvidia).keys() & {"ptxas", "ptxas_blackwell"}:
        raise CannotCache(TritonReason.TRITON_SETTING, "the program has chosen a ptxas")
    files = {name: os.environ.get(name) for name in _ASSEMBLERS}
    files = {name: path for name, path in files.items() if path != inductors_ptxas}
    if not all(os.path.isfile(path) and is_a_binary(path) for path in files.values() if path):
        raise CannotCache(TritonReason.TRITON_SETTING, "its ptxas is a script")
    files["libdevice"] = knobs.nvidia.libdevice_path
    identities = [(name, hooked.hashed(path).identity) for name, path in files.items() if path]
    options = keyed_options(backend.parse_options({}))
    settings = [knobs.language.fp32_default, knobs.runtime.debug, hooked.cache.remaps_paths]
    settings += [sorted(keyed_variables().items()), sorted(options.items())]
    return digest_of([own.identity, _unpatched_frontend().digest, identities, settings])


def describe_kernel(kernel: Any, memo: Memo) -> str:
    """Hashes one of the program's own kernels, with all that it reads and how it is tuned."""
    reach, lines = Reach(_unpatched_frontend(), os.path.basename, memo), []
    if type(kernel) is Autotuner:
        configs = [each.all_kwargs() for each in kernel.configs]
        tuning = configs, kernel.keys, kernel.reset_to_zero, kernel.restore_value
        lines.append(reach.line("tuning", tuning))
        kernel = kernel.fn
    return digest_of([*lines, reach.line("kernel", kernel), *reach.functions()])


def _unpatched_frontend() -> Frontend:
    if (frontend := current_frontend()).patch:
        raise CannotCache(TritonReason.PATCHED_TRITON, frontend.patch)
    return frontend
