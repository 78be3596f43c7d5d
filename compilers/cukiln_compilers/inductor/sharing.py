"""Takes the place of AOTAutograd's cache and of the FX graph cache, while PyTorch compiles.

PyTorch's local caches have its own keys, which can be stale, so a compile neither reads nor writes
them. A tool that calls those caches itself, outside a compile, finds them as they are.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import compile_fx
from torch._inductor.codecache import FxGraphCache, GuardedCache
from torch._inductor.triton_bundler import TritonBundler

from cukiln_compilers.inductor import machine
from cukiln_compilers.inductor.calls import compilers_of, graph_of, is_hit, name_of_frame
from cukiln_compilers.inductor.entries import Entries
from cukiln_compilers.inductor.graphs import Candidate, GraphCall, SharedGraph
from cukiln_compilers.inductor.keys import Keys, reason_to_stand_aside
from cukiln_compilers.inductor.nodes import Nodes
from cukiln_compilers.inductor.traces import TraceCall
from cukiln_compilers.replacing import wrap

_Value = TypeVar("_Value")


class _Running(NamedTuple):
    """What the compile on this thread does in place of PyTorch's caches."""

    traces: Callable[[str], Iterator[Candidate]] | None = None
    graphs: Callable[[str], Iterator[Candidate]] | None = None
    save: Callable[[bytes], None] | None = None
    trim: Callable[[Any], Any] | None = None


class _ByKeyObject(Generic[_Value]):
    """Maps keys to values by identity.

    Two compiles may have equal keys and other facts, but PyTorch keeps each one's own string.
    """

    def __init__(self) -> None:
        self._values: dict[int, tuple[str, _Value]] = {}

    def add(self, key: str, value: _Value) -> None:
        self._values[id(key)] = key, value

    def get(self, key: str) -> _Value | None:
        return self._values.get(id(key), (key, None))[1]


_NOTHING = _Running()
_running = ContextVar("the running compile", default=_NOTHING)
_latest_trace: ContextVar[TraceCall | None] = ContextVar("the latest trace", default=None)


def share_graphs(entries: Entries, keys: Keys, undo: contextlib.ExitStack) -> None:
    hooks = _Hooks(entries, keys)
    wrap(AOTAutogradCache, "try_load", hooks.look_up_trace, undo)
    wrap(AOTAutogradCache, "save", hooks.save_trace, undo)
    wrap(compile_fx, "_compile_fx_inner", hooks.compile_graph, undo)
    wrap(GuardedCache, "iterate_over_candidates", _candidates, undo)
    wrap(AOTAutogradCache, "_write_to_local_cache", _write, undo)
    wrap(FxGraphCache, "_write_to_local_cache", _write, undo)
    wrap(TritonBundler, "collect", _collect, undo)


class _Hooks:
    def __init__(self, entries: Entries, keys: Keys) -> None:
        self._entries, self._keys = entries, keys
        self._traces: _ByKeyObject[TraceCall | bool] = _ByKeyObject()  # True if it is not shared
        self._graphs: _ByKeyObject[SharedGraph] = _ByKeyObject()

    def look_up_trace(self, stock: Any, module: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        look_up = functools.partial(stock, module, inputs, *rest, **named)
        nodes = self._entries.guarded(lambda: Nodes(graph_of(module), inputs))
        if not nodes or reason_to_stand_aside(nodes):
            return _call(look_up, _NOTHING)
        name, compilers = name_of_frame(), compilers_of(sys._getframe(2))
        self._entries.expect(name, machine.target_of(nodes.devices))
        call = TraceCall(self._entries, self._keys, name)
        traces = functools.partial(
            call.candidates, nodes=nodes, aot_config=rest[0], compilers=compilers
        )
        found = _call(look_up, _Running(traces, call.candidates_of_a_graph))
        is_to_be_saved = call.end_lookup(is_hit(found))
        if not is_hit(found):
            self._traces.add(call.key, call if is_to_be_saved else True)
            _latest_trace.set(call)
        return found

    def save_trace(self, stock: Any, key: str, entry: Any, *rest: Any, **named: Any) -> Any:
        save, written = functools.partial(stock, key, entry, *rest, **named), list[bytes]()
        if not (call := self._traces.get(key)):
            return _call(save, _NOTHING)
        returned = _call(save, _Running(save=written.append))
        if written and isinstance(call, TraceCall):
            parts = filter(None, (entry.compiled_fw, entry.compiled_bw))
            graphs = [self._graphs.get(part.fx_graph_cache_info[0]) for part in parts]
            self._entries.guarded(lambda: call.save(entry, written[0], graphs))
        return returned

    def compile_graph(self, stock: Any, graph: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        if trace := _latest_trace.get():
            trace.end_tracing()
        compile_here = functools.partial(stock, graph, inputs, *rest, **options)
        name = name_of_frame() + (" backward" if options.get("is_backward") else "")
        if not (nodes := self._entries.guarded(lambda: Nodes(graph, inputs))):
            return _call(compile_here, _NOTHING)
        if reason := reason_to_stand_aside(nodes):
            compiled = _call(compile_here, _NOTHING)
            self._entries.count_fallback("graph", name, reason)
            return compiled
        call = GraphCall(self._entries, self._keys, name, nodes, options, compile_here)
        compiled = _call(call.run, _Running(None, call.candidates, call.save, call.trim))
        if shared := self._entries.guarded(call.shared_as):
            self._graphs.add(compiled._fx_graph_cache_key, shared)
        return compiled


def _call(function: Callable[[], _Value], running: _Running) -> _Value:
    token = _running.set(running)
    try:
        return function()
    finally:
        _running.reset(token)


def _candidates(stock: Any, cache: Any, local: bool, remote_cache: Any, key: str) -> Any:
    running = _running.get()
    ours = running.graphs if issubclass(cache, FxGraphCache) else running.traces
    return ours(key) if ours else stock(cache, local, remote_cache, key)


def _write(stock: Any, key: str, content: bytes) -> None:
    if save := _running.get().save:
        save(content)
    else:
        stock(key, content)


def _collect(stock: Any, bundler: Any) -> Any:
    (bundle, metadata), trim = stock(bundler), _running.get().trim
    return trim(bundle) if trim else bundle, metadata
