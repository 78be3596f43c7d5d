"""NVRTC, JAX and the autotuner, with a real GPU."""

import sys

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.tile.tune import exhaustive_search

import cukiln
from cukiln_compilers.cutile.adapter.calls import device_target
from examples import EXAMPLES
from examples.device import DeviceArray, succeeded
from tests.gpu.test_launches import run

JAX_PROGRAM = """
import cuda.tile as ct, jax, jax.numpy as jnp
from cuda.tile.jax import OutputPlaceholder, cutile_call
from examples.elementwise import vector_add

a = jnp.arange(4096, dtype=jnp.float32)
out = OutputPlaceholder(a.shape, a.dtype)
result = jax.jit(lambda a: cutile_call((8,), vector_add, (a, a + 1, out, 512)))(a)
assert (result == 2 * a + 1).all()
"""


@pytest.mark.parametrize("info", ["none", "full"])
def test_a_cached_nvrtc_kernel_gives_the_right_result(online, new_client, info):
    source = """#include <cuda_fp16.h>
    template <int N> __global__ void scale(float* x) {
        x[threadIdx.x] = __half2float(__float2half(x[threadIdx.x])) * N;
    }"""
    arguments = source, cukiln.NvrtcOptions(device_target()), {}, ["scale<3>"]
    options = cukiln.CompileOptions().debug_info(info)
    _, result = (new_client().compile_nvrtc(*arguments, options) for _ in range(2))
    assert result.outcome == "hit"

    x = DeviceArray(np.arange(32, dtype=np.float32))
    module = succeeded(driver.cuModuleLoadData(result.cubin))
    name = result.lowered_names["scale<3>"].encode()
    address = np.uint64([x.__cuda_array_interface__["data"][0]])
    parameters = np.uint64([address.ctypes.data])
    function = succeeded(driver.cuModuleGetFunction(module, name))
    succeeded(driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, 0, parameters.ctypes.data, 0))
    assert x.to_numpy().tolist() == list(range(0, 96, 3))


def test_a_jax_call_is_served(online, new_cache):
    pytest.importorskip("jax", reason="this GPU machine has no JAX")
    for outcome in ("compiled", "hit"):
        variables = {"CUKILN_CACHE_DIR": new_cache(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        ran = run(sys.executable, "-c", JAX_PROGRAM, **variables)
        assert f"cuKiln: 1 kernel: 1 {outcome}\n" in ran.stderr


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_sweep_finds_the_same_configs_with_one_request_for_each(online, timeout):
    case = EXAMPLES["vector_add"].case()
    arrays = [DeviceArray(array) for array in case.arguments[:3]]

    def sweep():
        result = exhaustive_search(
            [128, 100, 256, 2048],
            0,
            lambda tile: (-(-100_000 // tile),),
            EXAMPLES["vector_add"].kernel,
            lambda tile: (*arrays, tile),
            lambda tile: {"occupancy": 5 if timeout else 6},
            quiet=True,
            single_run_timeout_sec=timeout,
        )
        return sorted(success.config for success in result.successes), result.failures

    stock, before = sweep(), online.stats()["outcomes"]
    cukiln.install()
    assert sweep() == stock
    assert online.stats()["outcomes"] == before | {"compiled": before["compiled"] + 3}
    np.testing.assert_allclose(arrays[2].to_numpy(), case.expected())
