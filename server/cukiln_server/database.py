"""Writes and reads the SQL record. Every method blocks, so call it from a thread."""

import hashlib
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import sqlalchemy as sa
from alembic.util import CommandError
from sqlalchemy.dialects.sqlite import insert

import cukiln_migrations
from cukiln_core.entries import CubinEntry
from cukiln_core.errors import ConfigurationError
from cukiln_core.jobs import JobEvent
from cukiln_core.keys import key_of
from cukiln_core.requests import Request
from cukiln_core.values import canonical_json
from cukiln_server import tables

CountKind = Literal["outcome", "reason"]
_LONGEST_FAILURE = 16_000


@dataclass
class Batch:
    requests: list[tuple[Request, CubinEntry]] = field(default_factory=list)
    runs: list[JobEvent] = field(default_factory=list)
    counts: Counter[tuple[int, CountKind, str]] = field(default_factory=Counter)


class Totals(NamedTuple):
    counts: dict[tuple[CountKind, str], int]
    runs: dict[str, int]  # by stage
    failed_runs: int
    cubins: int


class Database:
    def __init__(self, path: Path) -> None:
        """Opens the file, and brings it up to this release's schema."""
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)), connect_args={"isolation_level": None}
        )
        # sqlite3 would leave DDL outside transactions, and a killed migration half done.
        sa.event.listen(self._engine, "begin", lambda c: c.exec_driver_sql("BEGIN"))
        sa.event.listen(self._engine, "connect", lambda c, _: c.execute("PRAGMA journal_mode=WAL"))
        try:
            with self._engine.begin() as connection:
                cukiln_migrations.upgrade(connection)
        except (sa.exc.DatabaseError, CommandError) as error:
            self.close()
            cause = getattr(error, "orig", f"a newer cuKiln wrote it ({error})")
            raise ConfigurationError(f"cannot open {path}: {cause}") from error

    def close(self) -> None:
        self._engine.dispose()

    def write(self, batch: Batch) -> None:
        counts = insert(tables.counts)
        adding = counts.on_conflict_do_update(
            index_elements=tables.counts.primary_key,
            set_={"count": tables.counts.c["count"] + counts.excluded["count"]},
        )
        rows = (
            (adding, [_count_row(*which, count) for which, count in batch.counts.items()]),
            # Every server hears of every run, and any of them may answer a request.
            (insert(tables.runs).on_conflict_do_nothing(), [_run_row(run) for run in batch.runs]),
            (
                insert(tables.requests).on_conflict_do_nothing(),
                [_request_row(*answered) for answered in batch.requests],
            ),
        )
        with self._engine.begin() as connection:
            for statement, values in rows:
                if values:
                    connection.execute(statement, values)

    def totals(self) -> Totals:
        counts, runs = tables.counts.c, tables.runs.c
        by_name = sa.select(counts.kind, counts.name, sa.func.sum(counts["count"]))
        by_stage = sa.select(runs.stage, sa.func.count(), sa.func.count(runs.failure))
        cubins = sa.select(sa.func.count(tables.requests.c.bytecode_key.distinct()))
        with self._engine.connect() as connection:
            named = connection.execute(by_name.group_by(counts.kind, counts.name)).all()
            stages = connection.execute(by_stage.group_by(runs.stage)).all()
            return Totals(
                counts={(kind, name): count for kind, name, count in named},
                runs={stage: count for stage, count, _ in stages},
                failed_runs=sum(failed for _, _, failed in stages),
                cubins=connection.execute(cubins).scalar_one(),
            )


def _count_row(minute: int, kind: str, name: str, count: int) -> dict[str, object]:
    return {"minute": minute, "kind": kind, "name": name, "count": count}


def _run_row(run: JobEvent) -> dict[str, object]:
    # A child's log is untrusted, and may hold surrogates that no database takes.
    log = run.failure and run.failure.log[:_LONGEST_FAILURE].encode(errors="replace").decode()
    return {
        "id": run.run,
        "key": run.key,
        "stage": run.stage,
        "worker": run.worker,
        "seconds": run.seconds,
        "failure": log,
        "ended_at": time.time(),
    }


def _request_row(request: Request, entry: CubinEntry) -> dict[str, object]:
    return {
        **request.assembly.to_json(),
        "key": key_of(request),
        "route": request.route,
        "kernel": request.kernel,
        "body": zlib.compress(canonical_json(request.to_json())),
        "bytecode_key": entry.key,
        "cubin_sha256": hashlib.sha256(entry.cubin).hexdigest(),
        "cubin_bytes": len(entry.cubin),
        "created_at": time.time(),
    }
