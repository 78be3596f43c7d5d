"""What Inductor and Helion have timed on one machine is not timed on another."""

import shutil

import pytest

from tests.support import releases
from tests.support.tuning import build_mock_gpu

# Inductor saves the winner of a sweep through this hook, after a GPU has timed the configs.
BEST_CONFIG = """
import ctypes
ctypes.CDLL(os.environ["NVML"])
kernel = load_kernel(N, os.environ.get("MORE", ""))
say([config.kwargs["XBLOCK"] for config in kernel.configs])
if len(kernel.configs) > 1:
    kernel.save_cache_hook(kernel.configs[-1], 10**9, found_by_coordesc=False, triton_cache_hash="")
"""
# The pass keeps the graph from being shared, so that Inductor must choose a product again.
PRODUCT = """
config.post_grad_custom_post_pass = lambda graph: None
a, b = torch.ones(2, 4, 32), torch.ones(2, 32, 16)
say(torch.compile(torch.bmm, mode="max-autotune")(a, b).sum(), timings() > 0)
"""
HELION = """
import helion
from helion.autotuner import remote_cache
backend = remote_cache._load_remote_backend_if_configured()
say(os.environ.get("HELION_AUTOTUNE_CACHE"), backend and backend.get(os.environ["CUKILN_JOB"]))
if backend:
    backend.put(os.environ["CUKILN_JOB"], f"config {N}")
"""


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    build_mock_gpu(folder := tmp_path_factory.mktemp("gpu"), "libnvidia-ml.so.1")
    return folder / "libnvidia-ml.so.1"


def test_a_kernels_best_config_reaches_every_device_of_that_model(torch, nvml):
    [configs] = torch.run(BEST_CONFIG, NVML=nvml, N=0).said
    assert len(configs) > 1
    again = torch.run(BEST_CONFIG, NVML=nvml, N=5)
    assert (again.said, again.outcomes) == ([configs[-1:]], {"hit": 1})
    assert torch.run(BEST_CONFIG, NVML=nvml, N=0, GPU_NAME="Another").said == [configs]
    assert torch.run(BEST_CONFIG, NVML=nvml, N=0, GPU_OF_STREAMS="Another").said == [configs]
    assert torch.stock(BEST_CONFIG, NVML=nvml, N=0) == [configs]


def test_the_result_of_a_descent_is_final_though_a_compile_worker_has_loaded_it(torch, nvml):
    program = """
        import copy, ctypes, types, torch._inductor.compile_fx
        ctypes.CDLL(os.environ["NVML"])
        kernel = load_kernel(0, "'coordinate_descent_tuning': True")
        kernel._coordinate_descent_tuning = lambda launcher: "it searches"
        launcher = types.SimpleNamespace(config=copy.deepcopy(kernel.configs[0]))
        say(kernel.coordinate_descent_tuning(launcher) is launcher, launcher.config.num_warps)
        launcher.config.num_warps = 16
        kernel.save_cache_hook(launcher.config, 10**9, found_by_coordesc=True)
    """
    assert [torch.run(program, NVML=nvml).said for _ in range(2)] == [[[False, 4]], [[True, 16]]]


def test_a_program_that_keeps_configs_in_pytorchs_redis_cache_finds_them_there(
    torch, nvml, redis_url
):
    program = """
        import ctypes, torch._inductor.compile_fx
        ctypes.CDLL(os.environ["NVML"])
        kernel = load_kernel(0, "'autotune_remote_cache': True")
        say(len(kernel.configs) == 1)
        if kernel.save_cache_hook:
            kernel.save_cache_hook(kernel.configs[-1], 10**9, triton_cache_hash="hash")
    """
    given = {"NVML": nvml, "TORCHINDUCTOR_REDIS_URL": redis_url}
    given["TORCHINDUCTOR_CACHE_DIR"] = nvml.parent / "same place"
    assert torch.run(program, **given).said == [False]
    shutil.rmtree(given["TORCHINDUCTOR_CACHE_DIR"])
    assert torch.stock(program, **given) == [True]


def test_max_autotunes_choice_is_timed_once(torch):
    first, second = (torch.run(PRODUCT) for _ in range(2))
    assert (first.said, second.said) == ([[4096, True]], [[4096, False]])
    assert (first.outcomes["compiled"], second.outcomes["hit"]) == (1, 1)


def test_helion_gets_a_plug_in_only_with_shared_tuning(torch):
    program = f"sys.path.append({str(releases.helion())!r})" + HELION

    def said(*flags, **variables):
        return torch.run(program, flags, **variables).said[0]

    strict = "StrictRemoteAutotuneCache"
    assert said("--share-graphs") == [None, None]
    assert [said("--share-tuning", N=n) for n in (2, 3)] == [[strict, None], [strict, "config 2"]]
    own = "LocalAutotuneCache"
    assert said("--share-tuning", HELION_AUTOTUNE_CACHE=own) == [own, None]
