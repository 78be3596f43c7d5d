"""One compile of a graph by Inductor, which cuKiln answers in place of the FX graph cache."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from cukiln_compilers.framework import Made, Served, Work
from cukiln_compilers.inductor import InductorReason, machine, pickles
from cukiln_compilers.inductor.entries import Entries, Once, digest
from cukiln_compilers.inductor.keys import CUBINS, Keys
from cukiln_compilers.inductor.nodes import Nodes
from cukiln_compilers.inductor.request import ROUTE, InductorRequest
from cukiln_core import log
from cukiln_core.errors import CannotCache, Reason

# A lookup gives up after this many entries that are for other shapes, or cannot be loaded.
MAX_ENTRIES_TRIED = 64
_MAX_SHOWN_GUARDS = 100


class Candidate(NamedTuple):
    """What PyTorch's caches give for a key. PyTorch then checks its guards."""

    entry: Any
    content: bytes
    is_local: bool = False  # PyTorch unpacks three values


class SharedGraph(NamedTuple):
    request: InductorRequest  # of the entry that holds it
    settings: object  # those that it was compiled with


class _CompiledMeanwhile(BaseException):
    """Ends PyTorch's lookup, since the graph has been compiled meanwhile."""


class GraphCall:
    """One compile of a graph.

    PyTorch looks a graph up, compiles it and saves it, all in one function.

    The lease must be held around the last two. So a lookup that gets the lease calls that function
    again, with a lookup that finds nothing, and then ends the first call.
    """

    def __init__(
        self,
        entries: Entries,
        keys: Keys,
        name: str,
        nodes: Nodes,
        options: dict[str, Any],
        stock: Callable[[], Any],
    ) -> None:
        self._entries, self._keys, self._name = entries, keys, name
        self._nodes, self._options, self._stock = nodes, options, stock
        self._work = Work.begin(name, ROUTE, "graph")
        self._request: InductorRequest | None = None
        self._served: Served | None = None  # the entry that PyTorch was last given, or has made
        self._reason: StrEnum = InductorReason.NOT_CACHEABLE  # unless there is an entry
        self._second_call = Once(stock)
        self._content: bytes | None = None

    def shared_as(self) -> SharedGraph | None:
        if not (self._request and self._served):
            return None
        return SharedGraph(self._request, machine.current_settings())

    def run(self) -> Any:
        try:
            graph = self._stock()
        except _CompiledMeanwhile:
            graph = None
        if self._second_call.has_run:
            graph = self._second_call.for_the_program()
        if self._served or hasattr(graph, "source_code"):  # an empty graph is not compiled
            self._entries.cache.count(self._served or Served.by_stock(self._reason), self._work)
        return graph

    def candidates(self, key: str) -> Iterator[Candidate]:
        """Yields the stored graphs for a key.

        PyTorch takes the next only if the guards of the last do not hold.
        """
        if self._second_call.has_run:
            return
        self._reason = Reason.INTERNAL_ERROR
        self._request = self._guarded(lambda: self._first_request(key))
        for _ in range(MAX_ENTRIES_TRIED):
            self._served = self._request and self._guarded(self._serve)
            if self._second_call.has_run:
                raise _CompiledMeanwhile
            if not (self._request and self._served):
                return
            if candidate := load_graph(self._served):
                yield candidate
            self._entries.cache.count_use(self._served)
            self._request = self._request.after_rejecting(why_rejected(self._served, candidate))
        self._served, self._reason = None, InductorReason.NOT_CACHEABLE

    def save(self, content: bytes) -> None:
        self._content = content

    def trim(self, bundle: Any) -> Any:
        """Keeps of a graph's Triton files only the cubins that its key covers.

        A graph that is not shared keeps all its kernels, for a tool that saves it.
        """
        if not (self._request and self._second_call.has_run):
            return bundle
        is_keyed = CUBINS in self._request.facts
        return pickles.with_only_cubins(bundle) if is_keyed else pickles.no_cubins()

    def _guarded(self, ours: Callable[[], Any]) -> Any:
        return self._entries.guarded(ours, self._note)

    def _note(self, reason: StrEnum) -> None:
        self._reason = reason

    def _first_request(self, key: str) -> InductorRequest:
        facts = self._keys.facts_of_a_graph(self._nodes, self._options)
        target = machine.target_of(self._nodes.devices)
        return self._entries.request("graph", self._name, target, key, facts)

    def _serve(self) -> Served:
        assert self._request
        return self._entries.serve(self._request, self._compile)

    def _compile(self) -> Made:
        graph = self._second_call.for_the_cache()
        assert self._request
        if not self._content or graph._fx_graph_cache_key != self._request.subject:
            raise CannotCache(InductorReason.NOT_CACHEABLE, "PyTorch has not saved it")
        pickles.require_no_local_files(graph)
        self._keys.require_unedited_files()
        return Made({"pickle": pickles.pack(self._content)})


def load(served: Served) -> Candidate | None:
    """Unpickles a trace or a graph. Gives None if it passes its checksum and still cannot load."""
    with log.swallowing("loading a trace or a graph"):
        candidate = Candidate(*pickles.unpack(served))
        return candidate if hasattr(candidate.entry, "guards_expr") else None
    return None


def load_graph(served: Served) -> Candidate | None:
    with log.swallowing("writing a graph's cubins"):
        if candidate := load(served):
            pickles.write_cubins(candidate.entry)
        return candidate
    return None


def why_rejected(served: Served, candidate: Candidate | None) -> str:
    """Says in words why an entry cannot be used.

    Every client that rejects an entry gives the same words, so they meet at the next.
    """
    if not candidate:
        return f"cannot be loaded ({digest(served.cached.key)})"
    guards = str(candidate.entry.guards_expr)
    return f"needs {guards!a:.{_MAX_SHOWN_GUARDS}} ({digest(guards)})"
