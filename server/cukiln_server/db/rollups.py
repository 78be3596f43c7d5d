"""Sums a batch by hour and by day as it is written, so that a month is few rows to read."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from cukiln_core.replies import HITS, OUTCOMES, Outcome
from cukiln_server.db import tables

HOUR, DAY = 60, 1440  # in minutes
MICROSECONDS = 1_000_000
Facet = Literal["mode", "target", "route", "toolchain", "job"]
# A facet's names are "outcome:value", and those of "latency" are "outcome:upper bound".
CountKind = Literal["outcome", "reason", "latency", "waited", "saved"] | Facet
Counts = Mapping[tuple[int, CountKind, str], int]
Served = Mapping[tuple[Outcome, str, str], int]  # by outcome, job and key; the key may be empty


class Totals(NamedTuple):
    counts: dict[tuple[CountKind, str], int]
    runs: dict[str, int]  # by stage
    failed_runs: int
    cubins: int

    def named(self, wanted: CountKind) -> dict[str, int]:
        return {name: count for (kind, name), count in self.counts.items() if kind == wanted}

    @property
    def saved_seconds(self) -> float:
        return self.counts.get(("saved", ""), 0) / MICROSECONDS

    def waited_seconds(self, outcome: str) -> float:
        return self.counts.get(("waited", outcome), 0) / MICROSECONDS

    def latencies(self) -> dict[str, dict[float, int]]:
        """For each outcome, the number of requests in each bucket."""
        found: dict[str, dict[float, int]] = {}
        for name, count in sorted(self.named("latency").items()):
            outcome, _, bound = name.partition(":")
            found.setdefault(outcome, {})[float(bound)] = count
        return found

    def breakdown(self, facet: Facet) -> dict[str, dict[Outcome, int]]:
        counts = self.named(facet)
        values = sorted({name.partition(":")[2] for name in counts})
        return {
            v: {outcome: counts.get(f"{outcome}:{v}", 0) for outcome in OUTCOMES} for v in values
        }


def totals(connection: sa.Connection) -> Totals:
    counts, runs = tables.rollups.c, tables.runs.c
    by_name = sa.select(counts.kind, counts.name, sa.func.sum(counts["count"]))
    named = connection.execute(by_name.where(counts.span == DAY).group_by(counts.kind, counts.name))
    by_stage = sa.select(runs.stage, sa.func.count()).group_by(runs.stage)
    failed = sa.select(sa.func.count()).where(runs.failure.is_not(None))
    cubins = sa.select(sa.func.count(tables.requests.c.bytecode_key.distinct()))
    return Totals(
        counts={(kind, name): int(count) for kind, name, count in named},
        runs={row[0]: row[1] for row in connection.execute(by_stage)},
        failed_runs=connection.execute(failed).scalar_one(),
        cubins=connection.execute(cubins).scalar_one(),
    )


def rollup_rows(connection: sa.Connection, counts: Counts, served: Served) -> list[dict[str, Any]]:
    sums: Counter[tuple[int, str, str, int]] = Counter()
    for (minute, kind, name), count in counts.items():
        for span in (HOUR, DAY) if kind == "outcome" else (DAY,):
            sums[span, kind, name, minute // span * span] += count
    today = int(time.time()) // 60 // DAY * DAY
    for kind, name, count in _described(connection, served):
        sums[DAY, kind, name, today] += count
    return [
        {"span": span, "kind": kind, "name": name, "minute": minute, "count": count}
        for (span, kind, name, minute), count in sorted(sums.items())
    ]


def _described(connection: sa.Connection, served: Served) -> Iterator[tuple[CountKind, str, int]]:
    """A hit brings only its key, so the rest is looked up here, off its path."""
    recorded = _recorded(connection, list({key for _, _, key in served}))
    for (outcome, job, key), times in served.items():
        row = recorded.get(key)
        yield "job", f"{outcome}:{job}", times
        yield "mode", f"{outcome}:{row.mode if row else ''}", times
        yield "target", f"{outcome}:{row.target if row else ''}", times
        yield "route", f"{outcome}:{row.route if row else ''}", times
        yield "toolchain", f"{outcome}:{row.assembler if row else ''}", times
        if row and outcome in HITS:
            yield "saved", "", times * round(row.cost * MICROSECONDS)


def _recorded(connection: sa.Connection, keys: list[str]) -> dict[str, Any]:
    first, second = tables.requests, tables.requests.alias()
    cost = first.c.seconds + sa.func.coalesce(second.c.seconds, 0)
    is_second_stage = (second.c.key == first.c.bytecode_key) & (second.c.key != first.c.key)
    query = sa.select(
        *first.c["key", "mode", "target", "route", "assembler"], cost.label("cost")
    ).outerjoin_from(first, second, is_second_stage)
    return {
        row.key: row
        for chunk in tables.in_chunks(keys)
        for row in connection.execute(query.where(first.c.key.in_(chunk)))
    }
