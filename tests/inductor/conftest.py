import pytest

from tests.support import programs, releases, warm
from tests.support.local_caches import without_entries
from tests.support.torch_programs import Programs

# What any first compile imports, hashes and prepares. Inductor's threads would not outlive a fork.
_GET_READY = """
import torch._inductor.compile_fx, torch._inductor.codegen.cpp, torch._inductor.codegen.triton
import torch._dynamo.backends.debugging, torch._inductor.codecache as codecache
from torch._inductor.fx_passes import fuse_attention, mkldnn_fusion, pad_mm
codecache.torch_key(), codecache.CacheBase.get_system()
import h11, redis, torch._inductor.choices
with torch._inductor.config.patch(fx_graph_cache=False):
    torch.compile(torch.atan)(torch.ones(4))
# A program may still add a decomposition, and it counts only its own compiles.
torch._dynamo.reset()
torch._inductor.decomposition.fast_random_decomps.cache_clear()
torch._dynamo.utils.counters.clear()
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
    parent = warm.Parent(_GET_READY, programs.environment(**shared), ends_quickly=True)
    return parent.python(), shared


@pytest.fixture(scope="session")
def cache_that_knows_the_compilers(_parent_with_torch, tmp_path_factory):
    """Here `new_cache` copies this one, which spares each program the hashing of PyTorch."""
    cache, folder = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("first")
    first = Programs(*_parent_with_torch, folder, lambda: cache, "off")
    first.run(
        "say_first(torch.atan)\nload_kernel(0).precompile(True)",
        CUKILN_JOB="first",
        CUKILN_STRICT=0,
    )
    return without_entries(cache)


@pytest.fixture
def torch(_parent_with_torch, service, tmp_path, new_cache):
    """Its programs share Inductor's folder for the sake of its C++ kernels."""
    made = Programs(*_parent_with_torch, tmp_path, new_cache, service.url)
    made.forget_graphs()
    return made
