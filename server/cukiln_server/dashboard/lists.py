"""The lists of misses, failures, runs and tuning records. Every function blocks."""

import json
from typing import Any, get_args

import sqlalchemy as sa

from cukiln_compilers.differences import Kind
from cukiln_core.replies import OUTCOMES, Failure
from cukiln_server.dashboard.view import View, has_value
from cukiln_server.db import program_runs, tables
from cukiln_server.db.misses import churn_among, with_diffs
from cukiln_server.db.requests import keys_used_by, last_stages
from cukiln_server.db.tables import Row

_misses, _runs = tables.misses.c, tables.program_runs.c


def misses(connection: sa.Connection, view: View, may_read_source: bool) -> Row:
    query = _chosen_misses(view)
    narrower = (
        _misses[name] == view.more[name] for name in ("kind", "outcome") if name in view.more
    )
    page = view.page(
        connection, query.where(*narrower), _misses.created_at.desc(), _misses.id.desc()
    )
    if may_read_source:
        with_diffs(connection, page["rows"])
    keep_recorded_keys(connection, page["rows"], may_read_source)
    for row in page["rows"]:
        del row["compared_with"]
    return page | {"churn": churn_among(connection, query.order_by(_misses.created_at.desc()))}


def miss_kinds(connection: sa.Connection, view: View) -> dict[str, int]:
    query = _chosen_misses(view).where(_misses.kind.in_(get_args(Kind)))  # for the index
    query = query.with_only_columns(_misses.kind, sa.func.sum(_misses["count"]))
    return dict(connection.execute(query.group_by(_misses.kind)).all())


def failures(connection: sa.Connection, view: View) -> Row:
    columns = tables.failures.c
    query = tables.failures.select().where(view.during(columns.created_at), *view.matching(columns))
    page = view.page(connection, query, columns.created_at.desc(), columns.id)
    for row in page["rows"]:
        row["headline"] = Failure(row["stage"], row["log"]).headline
    return page


def runs(connection: sa.Connection, view: View) -> Row:
    """Gives a page of the runs that ended in or after the period, and began before its end."""
    facets, wanted = tables.program_run_facets.c, dict(view.filters)
    query = sa.select(*program_runs.FACTS).where(
        _runs.started_at < 60.0 * view.end, _runs.started_at + _runs.seconds >= 60.0 * view.first
    )
    if "job" in wanted:
        query = query.where(_runs.job == wanted.pop("job"))
    if (outcome := view.more.get("outcome")) in OUTCOMES:
        query = query.where(_runs[str(outcome)] > 0)
    wanted |= {"reason": view.more["reason"]} if "reason" in view.more else {}
    for facet, value in wanted.items():
        has_it = (
            facets.facet == facet,
            has_value(facets.value, facet, value),
            facets.run == _runs.id,
        )
        query = query.where(sa.exists().where(*has_it))
    return view.page(connection, query, _runs.started_at.desc(), _runs.id)


def tuning_records(connection: sa.Connection, view: View) -> Row:
    """Gives a page of tuning records.

    A record names no frontend, target or mode, so those filters do not apply.
    """
    records, uses = tables.tuning_records.c, tables.uses.c
    used = sa.select(sa.func.sum(uses["count"])).where(uses.key == records.key).scalar_subquery()
    query = sa.select(tables.tuning_records, sa.cast(used, sa.BigInteger).label("uses"))
    query = query.where(view.during(records.created_at))
    for facet, column in (("kernel", records.kernel), ("toolchain", records.compiler)):
        if facet in view.filters:
            query = query.where(has_value(column, facet, view.filters[facet]))
    if "job" in view.filters:
        query = query.where(records.key.in_(keys_used_by(view.filters["job"])))
    page = view.page(connection, query, records.created_at.desc(), records.key)
    for row in page["rows"]:
        body = json.loads(row.pop("body"))
        row |= {name: body[name] for name in ("configs", "best", "seconds")}
        row["failed"] = len(body["failures"])
    return page


def keep_recorded_keys(connection: sa.Connection, rows: list[Row], may_see_keys: bool) -> None:
    """Clears each row's key, unless it is recorded and the caller may see keys.

    A key opens its entry, and a link to one that was never stored would lead nowhere.
    """
    recorded = last_stages(connection, [row["key"] for row in rows if row["key"] and may_see_keys])
    for row in rows:
        row["key"] = row["key"] if row["key"] in recorded else None


def _chosen_misses(view: View) -> Any:
    return tables.misses.select().where(view.during(_misses.created_at), *view.matching(_misses))
