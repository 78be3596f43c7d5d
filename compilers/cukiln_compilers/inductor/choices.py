"""Takes the place of Inductor's file of timed choices: max-autotune's, and whether to pad."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import codecache, config
from torch._inductor.fx_passes import pad_mm

from cukiln_compilers.framework import Made
from cukiln_compilers.inductor import machine
from cukiln_compilers.inductor.entries import (
    Entries,
    Once,
    digest,
    has_other_ranks,
    result_of,
    tuning_result,
)
from cukiln_compilers.inductor.file_names import name_on_any_device
from cukiln_compilers.inductor.nodes import Nodes
from cukiln_compilers.inductor.request import InductorRequest
from cukiln_compilers.replacing import wrap
from cukiln_core.requests import Key, key_of
from cukiln_core.values import Json

_Timings = dict[Any, float]


def share_choices(entries: Entries, undo: contextlib.ExitStack) -> None:
    results = _Results(entries)

    def lookup(
        stock: Any,
        cache: Any,
        choices: list[Any],
        op: str,
        inputs: str,
        benchmark: Any,
        hint_override: Any = None,
    ) -> Any:
        problem = inputs, hint_override
        if not (request := entries.guarded(lambda: _of_choices(entries, choices, op, problem))):
            return stock(cache, choices, op, inputs, benchmark, hint_override)
        return results.timings(request, choices, benchmark)

    def get_should_pad(stock: Any, key: str) -> Any:
        request = entries.guarded(lambda: _of_padding(entries, key))
        return results.find(request) if request else stock(key)

    def set_should_pad(stock: Any, key: str, value: bool) -> None:
        if request := entries.guarded(lambda: _of_padding(entries, key)):
            results.add(request, bool(value))
        else:
            stock(key, value)

    wrap(codecache.PersistentCache, "lookup", lookup, undo)
    wrap(pad_mm, "get_cached_should_pad", get_should_pad, undo)
    wrap(pad_mm, "set_cached_should_pad", set_should_pad, undo)


class _Results:
    """Remembers tuning results.

    Each layer of a model asks again, so a result is fetched and counted only once.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._known: dict[Key, Json] = {}

    def find(self, request: InductorRequest) -> Json:
        entries, work = self._entries, self._entries.begin(request)
        if (key := key_of(request)) not in self._known and (
            served := entries.guarded(lambda: entries.find(request))
        ):
            self._known[key] = result_of(entries.cache.count(served, work))
        return self._known.get(key)

    def add(self, request: InductorRequest, result: Json) -> None:
        self._known[key_of(request)] = result
        self._entries.guarded(lambda: self._entries.add(request, tuning_result(result)))

    def timings(
        self,
        request: InductorRequest,
        choices: list[Any],
        benchmark: Callable[[list[Any]], _Timings] | None,
    ) -> _Timings:
        """Gives the time of each choice, from a shared result or by `benchmark`.

        A result has the time of each choice, in their order.
        """
        if benchmark and (key := key_of(request)) not in self._known:
            measure, work = Once(lambda: benchmark(choices)), self._entries.begin(request)

            def make() -> Made:
                timings = measure.for_the_cache()
                return tuning_result([float(timings[choice]) for choice in choices])

            if served := self._entries.guarded(lambda: self._entries.serve(request, make)):
                self._known[key] = result_of(self._entries.cache.count(served, work))
            if measure.has_run or not served:
                return measure.for_the_program()
        return dict(zip(choices, self.find(request) or (), strict=False))


def _of_choices(
    entries: Entries, choices: list[Any], op: str, problem: object
) -> InductorRequest | None:
    # Every rank must take part in timing a collective, so none may skip that or wait for another.
    graphs = filter(None, (getattr(choice, "gm", None) for choice in choices))
    if has_other_ranks() and any(Nodes(graph, ()).has_collectives for graph in graphs):
        return None
    devices = {choice.layout.device for choice in choices}
    return _request(entries, op, devices, [problem, *map(_describe, choices)])


def _of_padding(entries: Entries, key: str) -> InductorRequest | None:
    """Gives the request for whether to pad a product.

    Inductor's key names no device, and its own file is that of the current GPU.
    """
    devices = [torch.device("cpu")]
    if torch.cuda.is_initialized():
        devices = [torch.device("cuda", torch.cuda.current_device())]
    return _request(entries, "padding of a product", devices, key)


def _request(entries: Entries, name: str, devices: Any, what: object) -> InductorRequest | None:
    is_off = config.force_disable_caches or not config.autotune_local_cache
    if (
        is_off
        or config.autotune_remote_cache is False
        or not machine.has_only_known_devices(devices)
    ):
        return None
    facts = machine.gpu_facts(devices) or machine.cpu_facts()
    facts["precision"] = machine.describe_precision()
    versions = codecache.torch_key(), codecache.CacheBase.get_system()["hash"]
    subject = digest(name, what, versions, torch.compiler.config.cache_key_tag)
    return entries.request("tuning result", name, machine.target_of(devices), subject, facts)


def _describe(choice: Any) -> str:
    """Names a choice in the same way on every device.

    The hash of a Triton template is that of its file, which holds the index of the device.
    """
    text = str(choice.hash_key())
    if path := getattr(getattr(choice, "bmreq", None), "module_path", None):
        return text.replace(os.path.basename(path).removesuffix(".py"), name_on_any_device(path))
    return text
