"""Takes the place of Inductor's files of each Triton kernel's best config.

A config is read when its kernel is loaded, and found only when the kernel first runs. Ranks may
communicate in between, so it takes no lease.
"""

import contextlib
from typing import Any

import torch
from torch._inductor.runtime.autotune_cache import AutotuneCache

from cukiln_compilers.inductor import InductorReason
from cukiln_compilers.inductor.entries import Entries, digest, result_of, tuning_result
from cukiln_compilers.inductor.file_names import gpu_in_file, heuristic_in_file, name_on_any_device
from cukiln_compilers.inductor.gpu_names import name_of_every_gpu
from cukiln_compilers.inductor.request import InductorRequest
from cukiln_compilers.replacing import wrap
from cukiln_core.errors import CannotCache
from cukiln_core.values import Json

# Inductor pickles its cache and its settings with the kernel, so this member of both is plain data.
# It is how a machine that has only that pickle, and not the kernel's file, knows the kernel.
KERNEL = "cukiln_kernel"
_SWEEP, DESCENT = "sweep", "coordinate descent"


class _Slot:
    """Stands in for the local cache of one kernel."""

    def __init__(self, config: Json = None) -> None:
        self.config = config

    def get(self, key: str) -> Json:
        return self.config

    def put(self, key: str, config: Json) -> None:
        self.config = config


def share_configs(entries: Entries, undo: contextlib.ExitStack) -> None:
    def create(stock: Any, inductor_meta: dict[str, Any], filename: str, configs_hash: str) -> Any:
        cache = stock(inductor_meta, filename, configs_hash)
        # A program that turns PyTorch's remote cache on or off has chosen where its results go.
        if cache and cache.local_cache and inductor_meta.get("autotune_remote_cache") is None:
            kernel = inductor_meta.get(KERNEL) or _describe(inductor_meta, filename)
            if kernel:
                inductor_meta[KERNEL] = vars(cache)[KERNEL] = kernel
        return cache

    def read(stock: Any, cache: Any) -> Any:
        if KERNEL not in vars(cache):
            return stock(cache)
        return stock(_with_slot(cache, _Slot(entries.guarded(lambda: _find(entries, cache)))))

    def save(
        stock: Any, cache: Any, config: Any, nanoseconds: int, *given: Any, **named: Any
    ) -> Any:
        if KERNEL not in vars(cache):
            return stock(cache, config, nanoseconds, *given, **named)
        slot = _Slot()
        returned = stock(_with_slot(cache, slot), config, nanoseconds, *given, **named)
        # Only a sweep's winner is saved with its hash. A descent may then start from it.
        search = _SWEEP if "triton_cache_hash" in named else DESCENT
        made = tuning_result(slot.config, nanoseconds / 1e9)
        entries.guarded(lambda: entries.add(_request(entries, cache, search), made))
        return returned

    wrap(AutotuneCache, "create", create, undo)
    wrap(AutotuneCache, "_read", read, undo)
    wrap(AutotuneCache, "save", save, undo)


def searches_of(heuristic: str, inductor_meta: dict[str, Any]) -> list[str]:
    """Gives the searches that may have found a kernel's config, with the most thorough first."""
    if heuristic.startswith(("template", "fixed")):
        return []
    descends = inductor_meta.get("coordinate_descent_tuning") and heuristic != "user_autotune"
    return [DESCENT, _SWEEP] if descends else [_SWEEP]


def _describe(inductor_meta: dict[str, Any], filename: str) -> Json:
    """Describes a kernel by its file, or gives None unless it is for an NVIDIA GPU."""
    if not (gpu := gpu_in_file(filename)):
        return None
    return {
        "name": str(inductor_meta.get("kernel_name", "")),
        "file": name_on_any_device(filename),  # whose text has the settings and Triton's hash
        "gpu": gpu,
        "searches": searches_of(heuristic_in_file(filename), inductor_meta),
    }


def _find(entries: Entries, cache: Any) -> Json:
    for search in vars(cache)[KERNEL]["searches"]:
        work = entries.begin(request := _request(entries, cache, search))
        if served := entries.find(request):
            vars(cache)[KERNEL]["found by"] = search
            return result_of(entries.cache.count(served, work))
    return None


def _request(entries: Entries, cache: Any, search: str) -> InductorRequest:
    from torch._inductor.codecache import torch_key

    kernel = vars(cache)[KERNEL]
    index, capability = kernel["gpu"]
    # Inductor's compile workers must not use CUDA.
    is_at_hand = torch.cuda.is_initialized()
    if not (model := torch.cuda.get_device_name(index) if is_at_hand else name_of_every_gpu()):
        raise CannotCache(InductorReason.OTHER_DEVICE, "the model of the GPU is unknown")
    tag = torch.compiler.config.cache_key_tag
    subject = digest(kernel["file"], cache.configs_hash, torch_key(), tag)
    facts = {"GPU": model, "search": search}
    return entries.request("tuning result", kernel["name"], f"sm_{capability}", subject, facts)


def _with_slot(cache: Any, slot: _Slot) -> Any:
    ours = object.__new__(type(cache))  # `copy` would go through its methods for pickling
    vars(ours).update(vars(cache), local_cache=(slot, cache.local_cache[1]), remote_cache=None)
    return ours
