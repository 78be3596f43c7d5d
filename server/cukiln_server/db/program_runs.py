"""The runs of programs under `cukiln run`."""

import json
import secrets
import zlib
from typing import Any

import sqlalchemy as sa

from cukiln_core.replies import OUTCOMES
from cukiln_core.values import canonical_json
from cukiln_server.db import tables
from cukiln_server.db.tables import Row, program_run_facets, program_runs, storable
from cukiln_server.schemas import RunBody

_runs = program_runs.c
FACTS = [column for column in _runs if column.name != "body"]
_FACETS = ("kernel", "route", "target", "mode", "toolchain", "reason")
# The lists in a run's body. One that an earlier release recorded has only the first two.
_LISTS = ("compiles", "tuning", "compilers", "kernels", "advice")
_SLACK_SECONDS = 60  # between the clocks of two servers


def add_run(
    connection: sa.Connection, run: RunBody, job_label: str, is_trusted: bool, ended_at: float
) -> str:
    members, run_id = run.model_dump(), secrets.token_hex(8)
    figures = ("status", "seconds", "waited", "saved", "failed", "hit_rate")
    row = {name: members[name] for name in figures}
    row |= {outcome: run.outcomes.get(outcome, 0) for outcome in OUTCOMES}
    row |= {"id": run_id, "job": job_label, "program": run.program, "is_trusted": is_trusted}
    body = zlib.compress(canonical_json({name: members[name] for name in _LISTS}))
    connection.execute(
        program_runs.insert(), row | {"started_at": ended_at - run.seconds, "body": body}
    )
    seen = {(f, storable(each[f] or "")) for each in members["compiles"] for f in _FACETS}
    if facets := [{"facet": facet, "value": value, "run": run_id} for facet, value in seen]:
        connection.execute(program_run_facets.insert(), facets)
    return run_id


def find_run(connection: sa.Connection, run_id: str) -> Row | None:
    return _whole(connection, _runs.id == run_id)


def previous_run(connection: sa.Connection, run: Row) -> Row | None:
    """Gives the job's run before this one, if possible of the same program.

    Only a trusted run counts as the one before a trusted run.
    """
    is_earlier = (_runs.job == run["job"]) & (_runs.started_at < run["started_at"])
    is_earlier &= _runs.is_trusted if run["is_trusted"] else sa.true()
    same_program = _whole(connection, is_earlier & (_runs.program == run["program"]))
    return same_program or (_whole(connection, is_earlier) if run["job"] else None)


def latest_with_kernel(
    connection: sa.Connection, job_label: str, kernel: str, before: float
) -> str | None:
    """Gives the id of the job's latest trusted run that had ended by then, and had this kernel."""
    facets = program_run_facets.c
    has_it = facets.facet == "kernel", facets.value == kernel, facets.run == _runs.id
    query = sa.select(_runs.id).where(_runs.job == job_label, _runs.is_trusted)
    query = query.where(_runs.started_at + _runs.seconds < before, sa.exists().where(*has_it))
    run_id: str | None = connection.scalar(query.order_by(_runs.started_at.desc()).limit(1))
    return run_id


def rows_during(connection: sa.Connection, run: Row, query: Any) -> list[Row]:
    """Gives its job's misses or failures of about its time, first those that lie within it.

    Each has `seconds_outside`, so a later run's can never take the place of its own.
    """
    start, end, columns = (
        run["started_at"],
        run["started_at"] + run["seconds"],
        query.selected_columns,
    )
    is_near = columns.created_at.between(start - _SLACK_SECONDS, end + _SLACK_SECONDS)
    rows = tables.rows_of(connection, query.where(columns.job == run["job"], is_near))
    for row in rows:
        row["seconds_outside"] = max(0, start - row["created_at"], row["created_at"] - end)
    return sorted(rows, key=lambda row: (row["seconds_outside"], row["created_at"]))


def _whole(connection: sa.Connection, which: sa.ColumnElement[bool]) -> Row | None:
    query = program_runs.select().where(which).order_by(_runs.started_at.desc()).limit(1)
    if not (found := connection.execute(query).first()):
        return None
    row = found._asdict()
    body: Row = json.loads(zlib.decompress(row.pop("body")))
    return row | {name: body.get(name, []) for name in _LISTS}
