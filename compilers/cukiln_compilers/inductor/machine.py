"""The facts about this machine and process that decide a graph, and that PyTorch's keys miss."""

import contextlib
import functools
import os
import platform
import re
import sys
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch._inductor import config, config_comms, cpp_builder, exc
from torch.fx.experimental import _config as fx_config

from cukiln_compilers.inductor.entries import digest, has_other_ranks

# Inductor reads these without making a setting of them.
_VARIABLES = (
    *("AOTI_RUNTIME_CHECK_INPUTS", "CUBLAS_WORKSPACE_CONFIG", "PYTORCH_REORDER_", "PYTORCH_SINK_"),
    *("TORCHINDUCTOR_", "TRITON_INTERPRET"),
)
_HARMLESS_IN_A_VARIABLE = ("CACHE", "REDIS", "THREADS", "WORKER")
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv"))
_ATTENTION_BACK_ENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
# Under each of these, a rank that compiles waits for a message from every other.
_COMMUNICATING_SETTINGS = (
    (config, "reorder_for_compute_comm_overlap"),
    (config, "distributed_max_autotune_gemm"),
    (config, "aten_distributed_optimizations.enable_overlap_scheduling"),
    (config, "aten_distributed_optimizations.spmd_check"),
    (config_comms, "runtime_estimations_align_across_all_distributed_ranks"),
    (config_comms, "reorder_for_compute_comm_overlap_broadcast_runtime_estimations"),
    (torch._functorch.config, "_sync_decision_cross_ranks"),
)


def has_only_known_devices(devices: Collection[Any]) -> bool:
    known = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")
    return all(device.type in known for device in devices)


def capabilities_of(devices: Collection[Any]) -> list[int]:
    return sorted({10 * gpu.major + gpu.minor for gpu in _gpus_of(devices)})


def target_of(devices: Collection[Any]) -> str:
    return next((f"sm_{each}" for each in capabilities_of(devices)), "")


def gpu_facts(devices: Collection[Any]) -> dict[str, str]:
    """Names each GPU's model and its count of SMs, which tells a GPU's partitions apart."""
    models = [f"{gpu.name}, {gpu.multi_processor_count} SMs" for gpu in _gpus_of(devices)]
    return {"GPU": "; ".join(models)} if models else {}


def cpu_facts() -> dict[str, str]:
    # Inductor leaves the number out of its code if there is a thread for each core.
    threads = torch.get_num_threads()
    return {
        "CPU": _describe_cpu(os.environ.get("ATEN_CPU_CAPABILITY")),
        "threads": f"{threads}{', one for each core' if threads == os.cpu_count() else ''}",
        "C++ compiler": _describe_compiler(),
    }


def rank_facts() -> dict[str, str]:
    """Passes over collectives look up the rank, and the members of a group by its name."""
    if not has_other_ranks():
        return {}
    world = torch.distributed.distributed_c10d._world
    groups = [(world.pg_names[group], [*ranks]) for group, ranks in world.pg_group_ranks.items()]
    return {"rank": str(torch.distributed.get_rank()), "process groups": digest(groups)}


def communicating_setting() -> str | None:
    """Names a setting under which ranks communicate while they compile, if one is on.

    If one rank skipped such a compile, or waited for it, the others would wait for ever.
    """
    for owner, name in _COMMUNICATING_SETTINGS if has_other_ranks() else ():
        if name in owner._config and getattr(owner, name):
            return name
    return None


def describe_precision() -> str:
    return " ".join(torch._C._get_fp32_precision_getter(*each) for each in _PRECISIONS)


def settings_facts() -> dict[str, str]:
    backends = torch.backends
    libraries = backends.cudnn.enabled, backends.cudnn.deterministic, backends.cudnn.benchmark
    variables = [
        (name, text)
        for name, text in sorted(os.environ.items())
        if name.startswith(_VARIABLES) and not any(map(name.__contains__, _HARMLESS_IN_A_VARIABLE))
    ]
    return {
        "Python": f"{sys.implementation.cache_tag}, sympy {sympy.__version__}",
        "default dtype": str(torch.get_default_dtype()),
        "precision": describe_precision(),
        "denormal numbers": "kept" if sys.float_info.min / 2 else "flushed",
        "cuDNN and oneDNN": str((*libraries, backends.mkldnn.enabled)),
        "variables": digest(variables),
        "other settings": digest(
            [each.save_config_portable() for each in (fx_config, config_comms)]
        ),
    }


def describe_autocast(devices: Collection[Any]) -> str:
    kinds = filter(torch.is_autocast_enabled, sorted({each.type for each in devices} - {"meta"}))
    return ", ".join(f"{torch.get_autocast_dtype(kind)} on {kind}" for kind in kinds) or "off"


def current_settings() -> object:
    """Gives what PyTorch's key of a graph holds of its settings, to compare within a process."""
    modes = torch._C._is_any_autocast_enabled(), torch.are_deterministic_algorithms_enabled()
    return config.save_config_portable(), modes


def tracing_facts(devices: Collection[Any]) -> dict[str, str]:
    attention = [getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in _ATTENTION_BACK_ENDS]
    attention += [torch._C._get_sdp_priority_order()]
    attention += [torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()]
    if _gpus_of(devices):
        attention += [torch._C._cudnn.getRuntimeVersion(), torch.version.cuda]
    einsum = torch.backends.opt_einsum
    modes = torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()
    return {
        "autocast": describe_autocast(devices),
        "attention back ends": digest(attention),
        "einsum": str(einsum.is_available() and einsum.enabled and einsum.strategy),
        "modes": str((*modes, torch.get_default_device())),
    }


def _gpus_of(devices: Collection[Any]) -> list[Any]:
    gpus = sorted((device for device in devices if device.type == "cuda"), key=str)
    return [torch.cuda.get_device_properties(device) for device in gpus]


@functools.cache
def _describe_cpu(chosen_by_variable: str | None) -> str:
    """Describes what the CPU can do.

    Inductor's own choice of vector instructions takes seconds, and follows from these.
    """
    found = torch.cpu.get_capabilities()
    features = sorted(name for name, value in found.items() if value is True)
    sizes = sorted(
        (name, value) for name, value in found.items() if name.endswith(("_size", "_length"))
    )
    name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{name} {digest(features, sizes, chosen_by_variable)}"


def _describe_compiler() -> str:
    with contextlib.suppress(exc.InvalidCxxCompiler):  # a graph may need none
        said = cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler())
        # The rest names its path. Each C++ kernel has the compiler itself in its own key.
        return ", ".join(re.findall(r"(?:gcc|clang) version [\d.]+", said)) or digest(said)
    return "none"
