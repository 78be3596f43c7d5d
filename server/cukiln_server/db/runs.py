"""The runs of compilers on workers."""

import sqlalchemy as sa

from cukiln_core.jobs import JobEvent
from cukiln_server.db.tables import Row, runs, storable

_MAX_FAILURE = 16_000


def run_row(run: JobEvent, now: float) -> Row:
    return {
        "id": run.run,
        "key": run.key,
        "stage": run.stage,
        "worker": run.worker,
        "seconds": run.seconds,
        "failure": run.failure and storable(run.failure.log[:_MAX_FAILURE]),
        "ended_at": now,
    }


def failures(connection: sa.Connection, limit: int) -> list[Row]:
    query = runs.select().where(runs.c.failure.is_not(None)).order_by(runs.c.ended_at.desc())
    return [row._asdict() for row in connection.execute(query.limit(limit))]
