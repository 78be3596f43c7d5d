"""Writes batches to the SQL record, and runs queries. Every method blocks."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy as sa

from cukiln_server.db import tables, usage
from cukiln_server.db.misses import Miss, add_misses
from cukiln_server.db.requests import purged_among
from cukiln_server.db.rollups import CountKind, retire_before, rollup_rows
from cukiln_server.db.tables import Row
from cukiln_server.db.working_sets import Reported, add_working_sets

Found = TypeVar("Found")

# A hit adds to five counters, and a Counter is slower at that.
new_counter: Callable[..., dict[Any, int]] = functools.partial(defaultdict, int)


@dataclass
class Batch:
    requests: list[Row] = field(default_factory=list)
    runs: list[Row] = field(default_factory=list)
    counts: dict[tuple[int, CountKind, str], int] = field(default_factory=new_counter)
    uses: dict[tuple[str, str], int] = field(default_factory=new_counter)  # by job label and key
    misses: list[Miss] = field(default_factory=list)
    releases: dict[str, str] = field(default_factory=dict)  # by the assembler's identity
    served: dict[tuple[int, str, str, usage.Subject], int] = field(default_factory=new_counter)
    working_sets: set[Reported] = field(default_factory=set)
    untrusted_labels: set[str] = field(default_factory=set)
    counted: dict[tuple[int, usage.Kind, str, str, usage.Subject], int] = field(
        default_factory=new_counter
    )
    failures: list[Row] = field(default_factory=list)


class Database:
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine

    def write(self, batch: Batch) -> None:
        insert = tables.insert_for(self.engine)
        uses, now = insert(tables.uses), time.time()
        using = uses.values(last_used_at=now).on_conflict_do_update(
            index_elements=tables.uses.primary_key,
            set_={
                "count": tables.uses.c["count"] + uses.excluded["count"],
                "last_used_at": now,
                "is_untrusted": tables.uses.c.is_untrusted | uses.excluded.is_untrusted,
            },
        )
        requests, recorded = insert(tables.requests), tables.requests.c
        rebuilt = ("writer", "bytecode_key", "cubin_sha256", "cubin_bytes", "seconds")
        recording = requests.on_conflict_do_update(
            index_elements=tables.requests.primary_key,
            set_={"purged_at": None} | {name: requests.excluded[name] for name in rebuilt},
            where=recorded.purged_at.is_not(None)
            | recorded.writer.is_distinct_from(requests.excluded.writer),
        )
        used = _rows(sorted(batch.uses.items()), "job", "key")
        # Every server hears of every run, and any of them may answer a request. Each writes in
        # one order, so that they cannot deadlock.
        rows = (
            (using, [row | {"is_untrusted": row["job"] in batch.untrusted_labels} for row in used]),
            (insert(tables.runs).on_conflict_do_nothing(), _sorted(batch.runs, "id")),
            (recording, _sorted(batch.requests, "key")),
            (insert(tables.failures).on_conflict_do_nothing(), batch.failures),
        )
        with self.engine.execution_options(is_writing=True).begin() as connection:
            purged = purged_among(connection, [each.key for each in batch.misses if each.key])
            for statement, values in rows:
                if values:
                    connection.execute(statement, values)
            counts = dict(batch.counts)
            for minute, saved in usage.add_usage(connection, batch.served, batch.counted).items():
                counts[minute, "saved", ""] = saved
            if sums := rollup_rows(counts):
                connection.execute(tables.adding(connection, tables.rollups), sums)
            for release in sorted(batch.releases.items()):
                connection.execute(
                    insert(tables.assemblers).values(release).on_conflict_do_nothing()
                )
            if batch.misses:
                add_misses(connection, batch.misses, purged)
            add_working_sets(connection, batch.working_sets)

    def run(self, query: Callable[..., Found], *arguments: object) -> Found:
        """Calls it with a connection and `arguments`, in one transaction."""
        with self.engine.begin() as connection:
            return query(connection, *arguments)

    def forget_before(self, moment: float) -> None:
        requests, records = tables.requests.c, tables.tuning_records.c
        runs, by_facet = tables.program_runs.c, (tables.usage, tables.usage_counts)
        old_runs = sa.select(runs.id).where(runs.started_at < moment)
        self.run(retire_before, moment)
        used, firsts = sa.select(tables.uses.c.key), tables.requests.alias().c
        needed = sa.union(used, sa.select(firsts.bytecode_key).where(firsts.key.in_(used)))
        for table, is_old in (
            (tables.uses, tables.uses.c.last_used_at < moment),
            (tables.requests, (requests.created_at < moment) & requests.key.not_in(needed)),
            (tables.tuning_records, (records.created_at < moment) & records.key.not_in(used)),
            (tables.working_sets, tables.working_sets.c.used_at < moment),
            (tables.failures, tables.failures.c.created_at < moment),
            (tables.program_run_facets, tables.program_run_facets.c.run.in_(old_runs)),
            (tables.program_runs, runs.started_at < moment),
            (tables.counts, tables.counts.c.minute < int(moment) // 60),
            *((t, t.c.minute + t.c.span <= int(moment) // 60) for t in by_facet),
        ):
            with self.engine.begin() as connection:
                connection.execute(table.delete().where(is_old))


def _rows(counts: Iterable[tuple[tuple[object, ...], int]], *columns: str) -> list[Row]:
    return [dict(zip(columns, which, strict=True), count=count) for which, count in counts]


def _sorted(rows: list[Row], column: str) -> list[Row]:
    return sorted(rows, key=lambda row: row[column])
