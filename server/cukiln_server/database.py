"""Writes and reads the SQL record. Every method blocks, so call it from a thread."""

import functools
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from cukiln_core.entries import CubinEntry
from cukiln_core.jobs import JobEvent
from cukiln_core.keys import key_of
from cukiln_core.replies import Outcome
from cukiln_core.requests import Request
from cukiln_server import tables
from cukiln_server.columns import body_of, request_of, storable
from cukiln_server.misses import Miss, explained
from cukiln_server.rollups import DAY, CountKind, rollup_rows

Row = dict[str, Any]
Found = TypeVar("Found")
_BY_MINUTE = ("outcome", "reason")
_LONGEST_FAILURE = 16_000
_LONGEST_NAME = 500  # Postgres indexes at most 2,704 bytes

# A hit adds to five tallies, and a Counter is slower at that.
new_tally: Callable[..., dict[Any, int]] = functools.partial(defaultdict, int)


@dataclass
class Batch:
    requests: list[Row] = field(default_factory=list)
    runs: list[Row] = field(default_factory=list)
    counts: dict[tuple[int, CountKind, str], int] = field(default_factory=new_tally)
    uses: dict[tuple[str, str], int] = field(default_factory=new_tally)  # by job and key
    misses: list[Miss] = field(default_factory=list)
    releases: dict[str, str] = field(default_factory=dict)  # by the assembler's identity
    served: dict[tuple[Outcome, str, str], int] = field(default_factory=new_tally)  # with job, key


class Totals(NamedTuple):
    counts: dict[tuple[CountKind, str], int]
    runs: dict[str, int]  # by stage
    failed_runs: int
    cubins: int


class Database:
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine

    def write(self, batch: Batch) -> None:
        insert: Any = postgresql.insert if self.engine.name == "postgresql" else sqlite.insert
        by_minute = sorted(item for item in batch.counts.items() if item[0][1] in _BY_MINUTE)
        uses, now = insert(tables.uses), time.time()
        using = uses.values(last_used_at=now).on_conflict_do_update(
            index_elements=tables.uses.primary_key,
            set_={"count": tables.uses.c["count"] + uses.excluded["count"], "last_used_at": now},
        )
        # Every server hears of every run, and any of them may answer a request. Each writes in
        # one order, so that they cannot deadlock.
        rows = (
            (_adding(insert(tables.counts)), [_count_row(*which, n) for which, n in by_minute]),
            (using, [_use_row(*which, count) for which, count in sorted(batch.uses.items())]),
            (insert(tables.runs).on_conflict_do_nothing(), _sorted(batch.runs, "id")),
            (insert(tables.requests).on_conflict_do_nothing(), _sorted(batch.requests, "key")),
        )
        with self.engine.begin() as connection:
            for statement, values in rows:
                if values:
                    connection.execute(statement, values)
            if sums := rollup_rows(connection, batch.counts, batch.served):
                connection.execute(_adding(insert(tables.rollups)), sums)
            for release in sorted(batch.releases.items()):
                connection.execute(
                    insert(tables.assemblers).values(release).on_conflict_do_nothing()
                )
            if batch.misses and (reasons := list(explained(connection, batch.misses))):
                connection.execute(insert(tables.misses).on_conflict_do_nothing(), reasons)

    def read(self, query: Callable[[sa.Connection], Found]) -> Found:
        with self.engine.connect() as connection:
            return query(connection)

    def forget_before(self, moment: float) -> None:
        requests = tables.requests.c
        is_unused = requests.key.not_in(sa.select(tables.uses.c.key))
        for table, is_old in (
            (tables.uses, tables.uses.c.last_used_at < moment),
            (tables.requests, (requests.created_at < moment) & is_unused),
            (tables.misses, tables.misses.c.created_at < moment),
            (tables.runs, tables.runs.c.ended_at < moment),
            (tables.counts, tables.counts.c.minute < int(moment) // 60),
            (tables.rollups, tables.rollups.c.minute + tables.rollups.c.span <= int(moment) // 60),
        ):
            with self.engine.begin() as connection:
                connection.execute(table.delete().where(is_old))

    def request(self, key: str) -> Request | None:
        requests = tables.requests.c
        query = sa.select(requests.route, requests.body).where(requests.key == key)
        with self.engine.connect() as connection:
            if not (row := connection.execute(query).first()):
                return None
        return request_of(row)

    def most_used(self, job: str | None, limit: int) -> list[Row]:
        requests, uses = tables.requests.c, tables.uses.c
        total = sa.func.sum(uses["count"]).label("uses")
        query = (
            sa.select(*requests["key", "kernel", "route", "target", "mode"], total)
            .join_from(tables.requests, tables.uses, uses.key == requests.key)
            .where(sa.true() if job is None else uses.job == job)
            .group_by(requests.key)
            .order_by(total.desc(), requests.key)
            .limit(limit)
        )
        with self.engine.connect() as connection:
            return [row._asdict() for row in connection.execute(query)]

    def totals(self) -> Totals:
        counts, runs = tables.rollups.c, tables.runs.c
        by_name = sa.select(counts.kind, counts.name, sa.func.sum(counts["count"]))
        by_name = by_name.where(counts.span == DAY)
        by_stage = sa.select(runs.stage, sa.func.count())
        failed = sa.select(sa.func.count()).where(runs.failure.is_not(None))
        cubins = sa.select(sa.func.count(tables.requests.c.bytecode_key.distinct()))
        with self.engine.connect() as connection:
            named = connection.execute(by_name.group_by(counts.kind, counts.name)).all()
            stages = connection.execute(by_stage.group_by(runs.stage)).all()
            return Totals(
                counts={(kind, name): int(count) for kind, name, count in named},
                runs={row[0]: row[1] for row in stages},
                failed_runs=connection.execute(failed).scalar_one(),
                cubins=connection.execute(cubins).scalar_one(),
            )


def _adding(insert: Any) -> Any:
    total = insert.table.c["count"] + insert.excluded["count"]
    return insert.on_conflict_do_update(
        index_elements=insert.table.primary_key, set_={"count": total}
    )


def _count_row(minute: int, kind: str, name: str, count: int) -> Row:
    return {"minute": minute, "kind": kind, "name": name, "count": count}


def _use_row(job: str, key: str, count: int) -> Row:
    return {"job": job, "key": key, "count": count}


def run_row(run: JobEvent) -> Row:
    return {
        "id": run.run,
        "key": run.key,
        "stage": run.stage,
        "worker": run.worker,
        "seconds": run.seconds,
        "failure": run.failure and storable(run.failure.log[:_LONGEST_FAILURE]),
        "ended_at": time.time(),
    }


def request_row(request: Request, entry: CubinEntry, seconds: float) -> Row:
    return {
        **request.assembly._replace(host="").to_json(),  # the body holds the host
        "key": key_of(request),
        "route": request.route,
        "kernel": storable(request.kernel[:_LONGEST_NAME]),
        "body": body_of(request),
        "bytecode_key": entry.key,
        "cubin_sha256": hashlib.sha256(entry.cubin).hexdigest(),
        "cubin_bytes": len(entry.cubin),
        "created_at": time.time(),
        "seconds": seconds,
    }


def _sorted(rows: list[Row], column: str) -> list[Row]:
    return sorted(rows, key=lambda row: row[column])
