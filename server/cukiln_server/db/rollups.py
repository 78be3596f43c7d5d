"""The whole farm's totals, which are summed by the day so that they are few rows to read."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import sqlalchemy as sa

from cukiln_server.db import tables

HOUR, DAY = 60, 1440  # in minutes
MICROSECONDS = 1_000_000
# The names of "latency" are "outcome:upper bound", and those of "upload" are routes.
CountKind = Literal["outcome", "reason", "latency", "waited", "saved", "upload"]
Counts = Mapping[tuple[int, CountKind, str], int]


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
        """Gives the number of requests in each bucket, for each outcome."""
        found: dict[str, dict[float, int]] = {}
        for name, count in sorted(self.named("latency").items()):
            outcome, _, bound = name.partition(":")
            found.setdefault(outcome, {})[float(bound)] = count
        return found


def totals(connection: sa.Connection) -> Totals:
    counts, runs = tables.rollups.c, tables.runs.c
    by_name = sa.select(counts.kind, counts.name, sa.func.sum(counts["count"]))
    is_wanted = (counts.span == DAY) & counts.kind.in_(get_args(CountKind))
    named = connection.execute(by_name.where(is_wanted).group_by(counts.kind, counts.name))
    by_stage = sa.select(runs.stage, sa.func.count()).group_by(runs.stage)
    failed = sa.select(sa.func.count()).where(runs.failure.is_not(None))
    cubins = sa.select(sa.func.count(tables.requests.c.bytecode_key.distinct()))
    return Totals(
        counts={(kind, name): int(count) for kind, name, count in named},
        runs={row[0]: row[1] for row in connection.execute(by_stage)},
        failed_runs=connection.execute(failed).scalar_one(),
        cubins=connection.execute(cubins).scalar_one(),
    )


def lifetime_totals(connection: sa.Connection) -> tuple[Totals, dict[str, int]]:
    """Gives the totals and the misses by kind, which include all that retention has deleted."""
    if connection.dialect.name == "postgresql":  # or a deletion could be seen by half
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    sums, (kinds, times) = totals(connection), tables.misses.c["kind", "count"]
    by_kind = sa.select(kinds, sa.func.sum(times)).group_by(kinds)
    misses = Counter(dict(connection.execute(by_kind).all()))
    counts, runs, failed_runs = Counter(sums.counts), Counter(sums.runs), sums.failed_runs
    for kind, name, count in connection.execute(tables.retired.select()):
        if kind == "failed":
            failed_runs += count
        elif kind in ("run", "miss"):
            (runs if kind == "run" else misses)[name] += count
        else:
            counts[kind, name] += count
    return sums._replace(counts=counts, runs=runs, failed_runs=failed_runs), misses


def retire_before(connection: sa.Connection, moment: float) -> None:
    """Deletes old sums, runs and misses, and adds what they came to to `retired`."""
    sums, runs, misses = tables.rollups.c, tables.runs.c, tables.misses.c
    gone: Counter[tuple[str, str]] = Counter()
    old = tables.rollups.delete().where(sums.minute + sums.span <= int(moment) // 60)
    for span, kind, name, count in connection.execute(
        old.returning(*sums["span", "kind", "name", "count"])
    ):
        if span == DAY and kind in get_args(CountKind):
            gone[kind, name] += count
    old = tables.runs.delete().where(runs.ended_at < moment)
    # SQLite 3.40 gets IS NULL wrong in a RETURNING clause.
    for stage, length in connection.execute(
        old.returning(runs.stage, sa.func.length(runs.failure))
    ):
        gone.update({("run", stage): 1, ("failed", ""): int(length is not None)})
    old = tables.misses.delete().where(misses.created_at < moment)
    for kind, count in connection.execute(old.returning(*misses["kind", "count"])):
        gone["miss", kind] += count
    if rows := [{"kind": k, "name": n, "count": count} for (k, n), count in sorted(gone.items())]:
        connection.execute(tables.adding(connection, tables.retired), rows)


def rollup_rows(counts: Counts) -> list[dict[str, Any]]:
    sums: Counter[tuple[str, str, int]] = Counter()
    for (minute, kind, name), count in counts.items():
        sums[kind, name, minute // DAY * DAY] += count
    return [
        {"span": DAY, "kind": kind, "name": name, "minute": minute, "count": count}
        for (kind, name, minute), count in sorted(sums.items())
    ]
