import pytest

from tests.support import programs, releases, warm
from tests.support.torch_programs import Programs

# What any first compile imports and hashes. Inductor's own threads would not outlive a fork.
_GET_READY = """
import torch._inductor.compile_fx, torch._inductor.codegen.cpp, torch._inductor.codegen.triton
import torch._dynamo.backends.debugging, torch._inductor.codecache as codecache
from torch._inductor.fx_passes import fuse_attention, mkldnn_fusion, pad_mm
codecache.torch_key(), codecache.CacheBase.get_system()
"""
# Without vector instructions, a C++ kernel compiles in a fraction of the time.
_QUICK_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "TORCHINDUCTOR_VEC_ISA_OK": "0"}


@pytest.fixture(scope="session")
def _parent_with_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inductor")
    shared = _QUICK_KERNELS | {
        "PYTHONPATH": releases.path_with(releases.pytorch(), releases.triton()),
        "TORCHINDUCTOR_CACHE_DIR": folder / "cache",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "TMPDIR": folder,
    }
    return warm.Parent(_GET_READY, programs.environment(**shared)).python(), shared


@pytest.fixture
def torch(_parent_with_torch, service, tmp_path, new_cache):
    """Its programs share Inductor's folder for the sake of its C++ kernels."""
    made = Programs(*_parent_with_torch, tmp_path, new_cache, service.url)
    made.forget_graphs()
    return made
