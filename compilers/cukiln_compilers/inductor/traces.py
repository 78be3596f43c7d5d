"""One lookup of a trace, which cuKiln answers in place of AOTAutograd's cache.

A trace takes no lease. It is whole only once its backward graph is compiled, and by then the
program has run the forward graph, for which it may need every other rank.
"""

import functools
import json
import time
import weakref
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

from cukiln_compilers.framework import Made, Served, Work
from cukiln_compilers.inductor import InductorReason, machine, pickles
from cukiln_compilers.inductor.donation import protect_saved_tensors
from cukiln_compilers.inductor.entries import Entries
from cukiln_compilers.inductor.graphs import (
    MAX_ENTRIES_TRIED,
    Candidate,
    SharedGraph,
    load,
    load_graph,
    why_rejected,
)
from cukiln_compilers.inductor.keys import FOLLOWING_FROM_A_TRACE, Keys
from cukiln_compilers.inductor.nodes import Nodes
from cukiln_compilers.inductor.request import ROUTE, InductorRequest
from cukiln_core import log
from cukiln_core.errors import CannotCache, Reason
from cukiln_core.values import canonical_json


class TraceCall:
    def __init__(self, entries: Entries, keys: Keys, name: str) -> None:
        self._entries, self._keys, self._name = entries, keys, name
        self._work = Work.begin(name, ROUTE, "trace")
        self.key = ""  # the very object that PyTorch will save the trace under
        self._request: InductorRequest | None = None
        self._reason: StrEnum = InductorReason.NOT_CACHEABLE  # unless there is a request
        self._served: Served | None = None  # the entry that PyTorch was last given
        self._graphs: dict[str, tuple[Served, Candidate]] = {}  # of that entry, by PyTorch's key
        self._missed_at = self._seconds = 0.0
        self._has_aliased_inputs = False
        self._unless_saved: weakref.finalize[Any, Any] | None = None

    def candidates(
        self, key: str, nodes: Nodes, aot_config: Any, compilers: Sequence[Any]
    ) -> Iterator[Candidate]:
        """Yields the stored traces for a key.

        PyTorch takes the next only if the guards of the last do not hold.
        """
        self.key, self._reason, guarded = key, Reason.INTERNAL_ERROR, self._entries.guarded
        self._request = guarded(
            lambda: self._first_request(nodes, aot_config, compilers), self._note
        )
        for _ in range(MAX_ENTRIES_TRIED):
            self._served = self._request and guarded(self._find)
            if not (self._request and self._served):
                return
            candidate = load(self._served)
            if candidate and guarded(functools.partial(self._prepare, candidate.entry)):
                yield candidate
                why = why_rejected(self._served, candidate)
            else:
                why = why_rejected(self._served, None)
            self._entries.cache.count_use(self._served)
            self._request = self._request.after_rejecting(why)
        self._request, self._reason = None, InductorReason.NOT_CACHEABLE

    def candidates_of_a_graph(self, key: str) -> Iterator[Candidate]:
        if key in self._graphs:
            yield self._graphs[key][1]

    def end_lookup(self, is_hit: bool) -> bool:
        """Gives True if the trace that PyTorch now makes is to be saved."""
        count, graphs = self._entries.cache.count, self._graphs
        self._graphs, self._missed_at = {}, time.monotonic()
        if is_hit and self._served:
            count(self._served, self._work)
            for served, _ in graphs.values():
                count(served, self._work._replace(noun="graph"))
        elif not self._request:
            count(Served.by_stock(self._reason), self._work)
        elif self._served:  # PyTorch could not use it after all
            self._request = self._request.after_rejecting(why_rejected(self._served, None))
        self._served = None
        if self._request and not is_hit:
            count_later = functools.partial(self._entries.count_fallback, "trace", self._name)
            self._unless_saved = weakref.finalize(self, count_later, InductorReason.NEVER_SAVED)
        return bool(self._request and not is_hit)

    def end_tracing(self) -> None:
        self._seconds = self._seconds or time.monotonic() - self._missed_at

    def save(self, trace: Any, content: bytes, graphs: Sequence[SharedGraph | None]) -> None:
        """Shares a finished trace, or counts why it cannot be shared.

        `graphs` has the forward graph and any backward graph, or None for one not shared.
        """
        assert self._request and self._unless_saved
        self._unless_saved.detach()
        try:
            # Such a trace depends on their overlap, and gives Dynamo guards that a hit would not.
            if self._has_aliased_inputs and _mutates_an_input(trace):
                raise CannotCache(InductorReason.MUTATED_ALIAS, "some have the same storage")
            links = canonical_json([self._link_to(graph, graphs[0]) for graph in graphs])
            self._keys.require_unedited_files()
            made = Made({"pickle": pickles.pack(content), "graphs": links}, seconds=self._seconds)
        except CannotCache as obstacle:
            log.debug("a trace is not shared: %s", obstacle)
            self._entries.count_fallback("trace", self._name, obstacle.reason)
        else:
            self._entries.add(self._request, made)

    def _first_request(
        self, nodes: Nodes, aot_config: Any, compilers: Sequence[Any]
    ) -> InductorRequest:
        facts = self._keys.facts_of_a_trace(nodes, aot_config, compilers)
        self._has_aliased_inputs = nodes.has_aliased_inputs
        target = machine.target_of(nodes.devices)
        return self._entries.request("trace", self._name, target, self.key, facts)

    def _note(self, reason: StrEnum) -> None:
        self._reason = reason

    def _find(self) -> Served | None:
        assert self._request
        return self._entries.find(self._request)

    def _prepare(self, trace: Any) -> bool:
        """Readies a trace and loads its graphs. Gives False if one has been evicted or purged."""
        assert self._served
        protect_saved_tensors(trace)
        self._graphs = {}
        for request in map(InductorRequest.from_json, json.loads(self._served.outputs["graphs"])):
            if not ((served := self._entries.find(request)) and (graph := load_graph(served))):
                return False
            self._graphs[request.subject] = served, graph
        return True

    def _link_to(self, graph: SharedGraph | None, forward: SharedGraph | None) -> Any:
        """Gives the request by which a trace leads to a graph.

        Raises CannotCache. A hit on the trace asks nothing about its graphs, so its key must imply
        theirs.
        """
        assert self._request
        if not (graph and forward):
            raise CannotCache(InductorReason.UNSHARED_GRAPH, "it has no entry")
        if graph.settings != forward.settings:
            raise CannotCache(InductorReason.UNSHARED_GRAPH, "the backward pass has other settings")
        for name, fact in graph.request.facts.items():
            if name not in FOLLOWING_FROM_A_TRACE and self._request.facts.get(name) != fact:
                raise CannotCache(InductorReason.UNSHARED_GRAPH, f"it differs in {name}")
        return graph.request.to_json()


def _mutates_an_input(trace: Any) -> bool:
    return any(
        each.mutates_data or each.mutates_metadata or each.mutates_storage_metadata
        for each in trace.runtime_metadata.input_info
    )
