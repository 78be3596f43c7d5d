"""The sums behind the overview. Every function blocks."""

from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa

from cukiln_core.replies import OUTCOMES, hit_rate
from cukiln_server.dashboard.view import View
from cukiln_server.db import latency, tables
from cukiln_server.db.rollups import DAY, MICROSECONDS
from cukiln_server.db.tables import FACETS, Row, rows_of
from cukiln_server.db.usage import FIGURES

_SPLIT_JOBS = 20
_MAX_STEPS = 730

_usage, _counts = tables.usage.c, tables.usage_counts.c
_SUMS = [sa.cast(sa.func.sum(_usage[name]), sa.BigInteger).label(name) for name in FIGURES]


def overview(connection: sa.Connection, view: View) -> Row:
    by_step = sa.select(_usage.minute, *_SUMS).where(*_chosen(view, _usage))
    steps = {row["minute"]: row for row in rows_of(connection, by_step.group_by(_usage.minute))}
    first = view.first or max(min(steps, default=view.end - DAY), view.end - _MAX_STEPS * DAY)
    waits, reasons = _counted(connection, view)
    series = [
        {"at": 60 * minute, "waits": _percentiles(waits[minute])} | _figures(steps.get(minute, {}))
        for minute in range(first, view.end, view.span)
    ]
    breakdowns = {facet: breakdown(connection, view, facet) for facet in FACETS}
    return {
        "totals": _figures({name: sum(step[name] for step in steps.values()) for name in FIGURES}),
        "series": series,
        "step_seconds": 60 * view.span,
        "is_widened": view.is_widened,
        "waits": _percentiles(waits[None]),
        "reasons": dict(reasons.most_common()),
        "breakdowns": breakdowns,
        "jobs": _by_job(connection, view) if view.more.get("split") == "job" else None,
    }


def breakdown(connection: sa.Connection, view: View, facet: str) -> Row:
    """Gives the busiest values first, or with `sort` those with the most of that figure."""
    requests = sa.func.sum(sum((_usage[outcome] for outcome in OUTCOMES), sa.literal(0)))
    sort = sa.func.sum(_usage[by]) if (by := view.more.get("sort", "")) in FIGURES else requests
    value = _usage[facet]
    values = sa.select(value).where(*_chosen(view, _usage, facet)).group_by(value)
    # The other sums are taken only for the values on this page.
    ranked = values.add_columns(sa.func.count().over()).order_by(sort.desc(), value)
    totals: dict[str, int] = dict(
        connection.execute(ranked.offset(view.offset).limit(view.size)).all()
    )
    a_route = sa.func.min(_usage.route).label("a_route")  # names a toolchain that no worker has had
    summed = rows_of(connection, values.add_columns(*_SUMS, a_route).where(value.in_(totals)))
    figures = {row[facet]: _figures(row) | {"route": row["a_route"]} for row in summed}
    counting = sa.select(sa.func.count()).select_from(values.subquery())
    total = max(totals.values()) if totals else connection.execute(counting).scalar_one()
    return view.paged([{"value": name} | figures[name] for name in totals], total)


def _chosen(view: View, columns: Any, *grouped_by: str) -> list[sa.ColumnElement[bool]]:
    """Gives the view's conditions, at the coarsest grain that can tell apart what is asked."""
    apart = {*view.filters, *grouped_by} & {"job", "kernel"}
    needs_both = len(apart) == 2 or (columns is _counts and "kernel" in apart)
    grain = "both" if needs_both else min(apart, default="neither")
    in_period = columns.minute.between(view.first, view.end - 1)
    return [columns.grain == grain, columns.span == view.span, in_period, *view.matching(columns)]


def _figures(sums: Row) -> Row:
    outcomes = {outcome: sums.get(outcome, 0) for outcome in OUTCOMES}
    seconds = {name: sums.get(name, 0) / MICROSECONDS for name in ("saved", "built")}
    return outcomes | seconds | {"requests": sum(outcomes.values()), "hit_rate": hit_rate(outcomes)}


def _counted(connection: sa.Connection, view: View) -> tuple[dict[Any, Any], Counter[str]]:
    """Gives the buckets of each sort of wait by minute, and the count of each reason.

    The buckets of the whole period are under None.
    """
    named = _counts["minute", "kind", "name"]
    query: Any = sa.select(*named, sa.func.sum(_counts["count"])).where(*_chosen(view, _counts))
    waits: dict[int | None, dict[str, Counter[float]]] = defaultdict(lambda: defaultdict(Counter))
    reasons: Counter[str] = Counter()
    for minute, kind, name, count in connection.execute(query.group_by(*named)):
        if kind == "reason":
            reasons[name] += int(count)
            continue
        outcome, _, bound = name.partition(":")
        sort = "queue" if kind == "queue" else "hit" if outcome == "hit" else "compile"
        for when in (minute, None):
            waits[when][sort][float(bound)] += int(count)
    return waits, reasons


def _percentiles(waits: dict[str, Counter[float]]) -> Row:
    return {
        sort: {"count": buckets.total()}
        | {f"p{rank}": latency.percentile(buckets, rank / 100) for rank in (50, 90, 99)}
        for sort, buckets in waits.items()
    }


def _by_job(connection: sa.Connection, view: View) -> list[Row]:
    busiest = breakdown(connection, view._replace(size=_SPLIT_JOBS), "job")
    jobs = [row["value"] for row in busiest["rows"]]
    query = sa.select(_usage.job, _usage.minute, *_SUMS).where(*_chosen(view, _usage, "job"))
    rows = rows_of(
        connection, query.where(_usage.job.in_(jobs)).group_by(_usage.job, _usage.minute)
    )
    return [
        {
            "job": job,
            "steps": {60 * row["minute"]: _figures(row) for row in rows if row["job"] == job},
        }
        for job in jobs
    ]
