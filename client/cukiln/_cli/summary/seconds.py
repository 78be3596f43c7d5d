"""Turns a run's compiles, which may overlap, into seconds on the clock."""

import bisect
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from cukiln._cli.summary.events import Compile, Events, Span, compiler_title
from cukiln_core.replies import HITS

AUTOTUNING = "autotuning"  # the timing of sweeps has a row of its own, as a compiler has


class Timed(Protocol):
    @property
    def at(self) -> float: ...

    @property
    def waited(self) -> float: ...


class Totals(NamedTuple):
    """The figures of one compiler or one kernel, over a whole run."""

    name: str
    outcomes: dict[str, int]
    waited: float
    saved: float


class _Gain(NamedTuple):
    """One wait, beside what it has replaced.

    Without cuKiln, the thread would have spent `cost` in place of `waited`.
    """

    at: float
    waited: float
    cost: float
    thread: int
    key: str | None = None


class _Chain:
    """Waits that followed one another."""

    def __init__(self) -> None:
        self.end, self.saved, self._keys = -math.inf, 0.0, set[str | None]()

    def add(self, gain: _Gain) -> None:
        end = gain.at + gain.waited
        # A framework's own cache would have had what is asked for again.
        if not (gain.key and gain.key in self._keys):
            # A trace and its graphs are found in one wait.
            self.saved += gain.cost - max(0, end - max(gain.at, self.end))
        self._keys.add(gain.key)
        self.end = max(self.end, end)


def by_compiler(events: Events) -> list[Totals]:
    """Gives the slowest first. No moment is in two rows, so they add up to the whole run's."""
    waited, groups = waited_by_compiler(events), defaultdict(list)
    for each in events.compiles:
        groups[compiler_title(each.route)].append(each)
    saved = {name: _saved(_gains(group), events.python_starts) for name, group in groups.items()}
    for name, kernels in _kernels_of_hit_graphs(events).items():
        saved[name] = max(0, saved[name] - _saved(_gains(kernels), events.python_starts))
    shared = (each for each in events.sweeps.values() if each.outcome == "shared")
    timings = [_Gain(each.at, 0, each.seconds + each.skipped, each.thread) for each in shared]
    saved[AUTOTUNING] = _saved(timings, events.python_starts)
    rows = (
        _totals(name, groups[name], waited.get(name, 0), saved.get(name, 0))
        for name in {*waited, *groups}
    )
    return _slowest_first(rows)


def by_kernel(events: Events) -> list[Totals]:
    """Gives the slowest first. Kernels that were compiled side by side each have that time."""
    groups = defaultdict(list)
    for each in events.compiles:
        groups[each.kernel].append(each)
    return _slowest_first(
        _totals(name, group, on_the_clock(group), _saved(_gains(group), events.python_starts))
        for name, group in groups.items()
    )


def waited_by_compiler(events: Events, also: Iterable[Span] = ()) -> dict[str, float]:
    waits: list[Compile | Span] = [*events.compiles, *events.spans, *also]
    named: list[tuple[str, Timed]] = [(compiler_title(each.route), each) for each in waits]
    return _share_out(named + [(AUTOTUNING, each) for each in events.sweeps.values()])


def on_the_clock(waits: Iterable[Timed]) -> float:
    """Gives the time for which at least one of them was under way."""
    return _share_out([("", each) for each in waits]).get("", 0)


def is_within(inner: Timed, outer: Timed) -> bool:
    return outer.at <= inner.at <= outer.at + outer.waited


def _share_out(named: Sequence[tuple[str, Timed]]) -> dict[str, float]:
    """Gives each moment to the wait that began last, so a kernel's is not its graph's too."""
    totals, now = defaultdict[str, float](float), -math.inf
    under_way: list[tuple[str, float]] = []
    in_order = sorted((each.at, each.at + each.waited, name) for name, each in named)
    for start, end, name in (*in_order, (math.inf, math.inf, "")):
        while under_way and now < start:
            latest, its_end = under_way[-1]
            if (until := min(its_end, start)) > now:
                totals[latest] += until - now
                now = until
            if its_end <= now:
                under_way.pop()
        now = start
        under_way.append((name, end))
    return totals


def _gains(compiles: Iterable[Compile]) -> list[_Gain]:
    return [
        _Gain(c.at, c.waited, c.waited if c.cost is None else c.cost, c.thread, c.key)
        for c in compiles
    ]


def _saved(gains: Iterable[_Gain], python_starts: Mapping[int, float]) -> float:
    """Adds up the threads that followed one another, and takes the most of those side by side.

    A thread follows the one that ended last before it began, as the jobs of `make -j` do.
    """
    threads = defaultdict[int, list[_Gain]](list)
    for gain in sorted(gains, key=lambda gain: gain.at):
        threads[gain.thread].append(gain)
    starts = {n: min(own[0].at, python_starts.get(n, math.inf)) for n, own in threads.items()}
    chains: list[_Chain] = []  # in the order of their ends
    end_of = operator.attrgetter("end")
    for thread in sorted(threads, key=starts.__getitem__):
        ended = bisect.bisect(chains, starts[thread], key=end_of)
        chain = chains.pop(ended - 1) if ended else _Chain()
        for gain in threads[thread]:
            chain.add(gain)
        bisect.insort(chains, chain, key=end_of)
    return max([0, *(chain.saved for chain in chains)])


def _kernels_of_hit_graphs(events: Events) -> dict[str, list[Compile]]:
    """Gives the kernels inside the graphs that hit, by the graphs' compiler.

    A graph's cost holds its kernels', which have rows of their own.
    """
    graphs = [each for each in events.compiles if each.noun == "graph" and each.outcome in HITS]
    routes, found = {each.route for each in graphs}, defaultdict[str, set[Compile]](set)
    for span in (each for each in events.spans if each.route in routes):
        if any(is_within(graph, span) for graph in graphs):
            inside = (each for each in events.compiles if is_within(each, span))
            found[compiler_title(span.route)].update(c for c in inside if c.route != span.route)
    return {name: [*kernels] for name, kernels in found.items()}


def _totals(name: str, compiles: list[Compile], waited: float, saved: float) -> Totals:
    outcomes = dict(Counter(each.outcome for each in compiles))
    return Totals(name, outcomes, round(waited, 3), round(saved, 3))


def _slowest_first(rows: Iterable[Totals]) -> list[Totals]:
    return sorted(rows, key=lambda row: (-row.waited, row.name))
