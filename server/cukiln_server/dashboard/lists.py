"""The lists of misses, failures and runs. Every function blocks."""

from collections import defaultdict
from typing import Any, get_args

import sqlalchemy as sa

from cukiln_compilers.differences import Kind
from cukiln_core.replies import OUTCOMES
from cukiln_server.dashboard.view import View
from cukiln_server.db import program_runs, tables
from cukiln_server.db.misses import churn_among, with_diffs
from cukiln_server.db.tables import Row, in_chunks

_misses, _runs = tables.misses.c, tables.program_runs.c
_SLACK_SECONDS = 60  # between a run's own clock and the server's


def misses(connection: sa.Connection, view: View, may_read_source: bool) -> Row:
    query = _chosen_misses(view)
    of_kind = query.where(_misses.kind == view.more["kind"]) if "kind" in view.more else query
    page = view.page(connection, of_kind, _misses.created_at.desc(), _misses.key)
    if may_read_source:
        with_diffs(connection, page["rows"])
    return page | {"churn": churn_among(connection, query.order_by(_misses.created_at.desc()))}


def miss_kinds(connection: sa.Connection, view: View) -> dict[str, int]:
    query = _chosen_misses(view).where(_misses.kind.in_(get_args(Kind)))  # for the index
    query = query.with_only_columns(_misses.kind, sa.func.count())
    return dict(connection.execute(query.group_by(_misses.kind)).all())


def failures(connection: sa.Connection, view: View) -> Row:
    columns = tables.failures.c
    query = tables.failures.select().where(view.during(columns.created_at), *view.matching(columns))
    return view.page(connection, query, columns.created_at.desc(), columns.id)


def runs(connection: sa.Connection, view: View) -> Row:
    """Those that ended in or after the period, and began before its end."""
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
        has_it = facets.facet == facet, facets.value == value, facets.run == _runs.id
        query = query.where(sa.exists().where(*has_it))
    return view.page(connection, query, _runs.started_at.desc(), _runs.id)


def run(
    connection: sa.Connection, run_id: str, with_reasons: bool, with_source: bool
) -> Row | None:
    if not (found := program_runs.find_run(connection, run_id)):
        return None
    missed = {each["key"]: each for each in found["compiles"] if each["outcome"] == "compiled"}
    start, end = found["started_at"], found["started_at"] + found["seconds"]
    query = tables.misses.select().where(
        _misses.job == found["job"],
        _misses.created_at.between(start - _SLACK_SECONDS, end + _SLACK_SECONDS),
    )
    chunks = in_chunks([*filter(None, missed)] if with_reasons else [])
    rows = [
        row for c in chunks for row in tables.rows_of(connection, query.where(_misses.key.in_(c)))
    ]
    for miss in with_diffs(connection, rows) if with_source else rows:
        missed[miss["key"]] |= {"why": miss["reason"], "diff": miss.get("diff")}
    if previous := program_runs.previous_run(connection, found):
        previous["changes"] = _changes(previous.pop("compiles"), found["compiles"])
    if not with_source:
        for each in found["compiles"]:
            del each["key"]
    return found | {"previous": previous}


def _chosen_misses(view: View) -> Any:
    return tables.misses.select().where(view.during(_misses.created_at), *view.matching(_misses))


def _changes(before: list[Row], after: list[Row]) -> list[Row]:
    """For each kernel that two runs did not use alike."""
    old, new = _by_kernel(before), _by_kernel(after)
    changes = []
    for kernel in sorted(old.keys() | new.keys()):
        if kernel not in old or kernel not in new:
            changes.append(
                {"kernel": kernel, "change": "new" if kernel in new else "no longer used"}
            )
            continue
        was, now = old[kernel], new[kernel]
        words = [
            f"{facet} {_listed(was[facet])} → {_listed(now[facet])}"
            for facet in ("target", "mode", "reason")
            if was[facet] != now[facet]
        ]
        added, dropped = len(now["key"] - was["key"]), len(was["key"] - now["key"])
        if (added or dropped) and not words:
            words.append(f"specializations: {added} new, {dropped} no longer used")
        changes += [{"kernel": kernel, "change": "; ".join(words)}] if words else []
    return changes


def _by_kernel(compiles: list[Row]) -> dict[str, dict[str, set[str]]]:
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for each in compiles:
        for facet in ("key", "target", "mode", "reason"):
            found[each["kernel"]][facet].update(filter(None, [each[facet]]))
    return found


def _listed(values: set[str]) -> str:
    return ", ".join(sorted(values)) or "none"
