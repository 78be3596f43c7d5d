"""Gives the facts that make PyTorch's key of a trace or of a graph whole, or says why none can."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch._inductor import config, decomposition, lowering
from torch._inductor.utils import get_donated_idxs

from cukiln_compilers.files import Memo
from cukiln_compilers.inductor import InductorReason, machine
from cukiln_compilers.inductor.entries import digest
from cukiln_compilers.inductor.extensions import describe_table, find_extensions, foreign_in_table
from cukiln_compilers.inductor.foreign import PACKAGE, foreign_code
from cukiln_compilers.inductor.install import PTXAS
from cukiln_compilers.inductor.nodes import Nodes
from cukiln_compilers.inductor.patches import Patches
from cukiln_core import log
from cukiln_core.errors import CannotCache

CUBINS = "Triton"  # a graph that has this fact holds its kernels' cubins
# A trace decides these facts of its graphs. Any other fact of theirs must be the trace's too.
FOLLOWING_FROM_A_TRACE = frozenset(
    {"annotations", "autocast in Inductor", "donated buffers", "offsets of inputs"}
)


class Keys:
    """Gives the facts that complete PyTorch's keys. Each method may raise CannotCache."""

    def __init__(self, memo: Memo, imported_at: float) -> None:
        self._memo, self._patches = memo, Patches(imported_at)

    def facts_of_a_trace(
        self, nodes: Nodes, aot_config: Any, compilers: Iterable[Any]
    ) -> dict[str, str]:
        facts = self.check_trace(nodes, aot_config, compilers)
        facts["decompositions of the trace"] = describe_table(aot_config.decompositions or {})
        shapes = torch._guards.TracingContext.get().fake_mode.shape_env
        facts["static inputs"] = digest(aot_config.static_input_indices, shapes.settings)
        return facts | machine.tracing_facts(nodes.devices) | self._common_facts(nodes)

    def facts_of_a_graph(self, nodes: Nodes, options: Mapping[str, Any]) -> dict[str, str]:
        facts = self.check_graph(nodes, options.values())
        facts["autocast in Inductor"] = machine.describe_autocast(nodes.devices)
        if options.get("is_backward"):
            facts["donated buffers"] = digest(get_donated_idxs() or None)
        return facts | self._common_facts(nodes)

    def check_trace(
        self, nodes: Nodes, aot_config: Any, compilers: Iterable[Any]
    ) -> dict[str, str]:
        """Gives the facts of its nodes. `compilers` are the functions that would get the trace."""
        facts = nodes.facts_of_a_trace()
        self._require_stock(also_for_tracing=True)
        code = next(filter(None, map(foreign_code, compilers)), None)
        if code := code or foreign_in_table(aot_config.decompositions or {}):
            raise CannotCache(InductorReason.EXTENDED, code)
        return facts

    def check_graph(self, nodes: Nodes, options: Iterable[Any]) -> dict[str, str]:
        """Gives the facts of its nodes."""
        self._require_stock(also_for_tracing=False)
        if code := next(filter(None, map(foreign_code, options)), None):
            raise CannotCache(InductorReason.EXTENDED, code)
        return nodes.facts_of_a_graph(self._memo)

    def require_unedited_files(self) -> None:
        if file := self._patches.edited_file():
            raise CannotCache(InductorReason.PATCHED, f"{file} has changed since its import")

    def _require_stock(self, also_for_tracing: bool) -> None:
        if setting := machine.communicating_setting():
            raise CannotCache(InductorReason.RANKS_COMMUNICATE, setting)
        functorch = torch._functorch.config
        if functorch.bundled_autograd_cache or functorch.bypass_autograd_cache_key:
            raise CannotCache(InductorReason.NOT_CACHEABLE, "it is being precompiled")
        for patch in chain(find_extensions(), self._patches.find()):
            if patch.affects_graphs or also_for_tracing:
                raise CannotCache(patch.reason, patch.detail)

    def _common_facts(self, nodes: Nodes) -> dict[str, str]:
        facts = machine.settings_facts() | machine.gpu_facts(nodes.devices)
        facts["lowerings"] = describe_table(lowering.lowerings)
        facts["decompositions"] = describe_table(decomposition.decompositions)
        facts |= machine.cpu_facts() if nodes.needs_cpu_kernels or config.cpp_wrapper else {}
        facts |= machine.rank_facts() if nodes.has_collectives else {}
        return facts | _cubin_facts(nodes)


def reason_to_stand_aside(nodes: Nodes) -> InductorReason | None:
    """Says why a graph is left to PyTorch's own caches, if it is."""
    switches = (
        config.fx_graph_remote_cache,
        torch._functorch.config.enable_remote_autograd_cache,
        # No key holds these two, and yet they are written into a graph's kernels.
        config.autotune_remote_cache,
        config.bundled_autotune_remote_cache,
    )
    # PyTorch would write to that cache all the same, and a shared graph lacks files that it needs.
    if True in switches:
        return InductorReason.REMOTE_CACHE_ON
    # A tool that turns it off, as vLLM does, counts on finding its graphs in the local cache later.
    if False in switches:
        return InductorReason.REMOTE_CACHE_OFF
    return None if machine.has_only_known_devices(nodes.devices) else InductorReason.OTHER_DEVICE


def _cubin_facts(nodes: Nodes) -> dict[str, str]:
    """Gives the facts that let a graph hold its cubins, or none.

    Without them the graph is still shared, and each of its kernels goes by its own key.
    """
    capabilities = machine.capabilities_of(nodes.devices)
    # Inductor changes Triton's libdevice while it compiles such a graph.
    changes_libdevice = config.emulate_precision_casts or getattr(
        config.eager_numerics, "use_pytorch_libdevice", False
    )
    if len(capabilities) != 1 or changes_libdevice or nodes.has_own_kernels:
        return {}
    if not torch.utils._triton.has_triton_package():
        return {}
    from cukiln_compilers.triton.graphs import describe_cubins

    try:
        ptxas = os.path.abspath(PACKAGE + PTXAS)
        return {CUBINS: describe_cubins(capabilities[0], ptxas)}
    except CannotCache as obstacle:
        log.debug("a graph leaves its cubins out: %s", obstacle)
        return {}
