"""Explains each miss from the SQL record, and reads the explanations back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from cukiln_compilers.all_compilers import compiler_of
from cukiln_compilers.differences import Difference, changed_lines, of_assembly
from cukiln_core.requests import Request
from cukiln_server.db import tables
from cukiln_server.db.requests import find_requests, small_request_of
from cukiln_server.db.tables import Row, storable

_CANDIDATES = 50
_MAX_NAMED = 3
_EDITS, _MAX_DIFFS = ("source", "several"), 50
_CHURN_COMPILES = 5
_CHURN_WINDOW = 5000
_FIRST_SEEN = Difference("first seen", "first seen")
_TOO_LARGE = Difference("several", "it is too large to be compared with the earlier requests")
_UNEXPLAINED = Difference("several", "it cannot be compared with the earlier requests")


class Miss(NamedTuple):
    key: str
    asked_at: float
    job: str
    job_prefix: str | None = None  # of an untrusted token, which is told only of its own requests
    mode_set_by: str = ""  # the names of the client's variables, with commas


def explained(connection: sa.Connection, misses: Sequence[Miss]) -> Iterator[dict[str, Any]]:
    """Rows for the table. Call it once the requests that missed have been written."""
    requests = tables.requests
    releases = {row.identity: row.release for row in connection.execute(tables.assemblers.select())}
    for miss in misses:
        if own := connection.execute(requests.select().where(requests.c.key == miss.key)).first():
            try:
                (kind, reason), nearest = _reason(connection, own, miss, releases)
            except (AttributeError, LookupError, TypeError, ValueError):
                # A request's values may have any shape.
                (kind, reason), nearest = _UNEXPLAINED, None
            yield {
                "key": miss.key,
                "created_at": miss.asked_at,
                "kernel": own.kernel,
                "job": miss.job,
                "kind": kind,
                "reason": storable(reason),
                "compared_with": nearest,
                "route": own.route,
                "target": own.target,
                "mode": own.mode,
                "toolchain": own.assembler,
            }


def newest(
    connection: sa.Connection,
    keys: list[str],
    kernel: str | None,
    job: str | None,
    limit: int,
    job_prefix: str | None,
) -> dict[str, Any]:
    """The newest misses that match, and the constants among them that keep changing."""
    misses = tables.misses.c
    query = tables.misses.select().where(_under(misses.job, job_prefix))
    query = query.order_by(misses.created_at.desc())
    if keys:
        query = query.where(misses.key.in_(keys))
    for column, wanted in ((misses.kernel, kernel), (misses.job, job)):
        if wanted is not None:
            query = query.where(column == wanted)
    rows = tables.rows_of(connection, query.limit(limit))
    return {"misses": rows, "churn": churn_among(connection, query)}


def churn_among(connection: sa.Connection, misses: Any) -> list[Row]:
    """The constants that keep changing, among the first of these misses."""
    columns = tables.misses.c
    query = misses.with_only_columns(columns.kernel, columns.reason).where(
        columns.kind == "constant"
    )
    changing = Counter(
        (kernel, reason.split("`")[1])
        for kernel, reason in connection.execute(query.limit(_CHURN_WINDOW))
    )
    return [
        {"kernel": name, "constant": constant, "compiles": compiles}
        for (name, constant), compiles in changing.most_common()
        if compiles >= _CHURN_COMPILES
    ]


def with_diffs(connection: sa.Connection, misses: list[Row]) -> list[Row]:
    """Gives the newest edits their changed lines, which are source."""
    edits = (each for each in misses if each["compared_with"] and each["kind"] in _EDITS)
    for miss in islice(edits, _MAX_DIFFS):
        requests = find_requests(connection, [miss["compared_with"], miss["key"]])
        if len(requests) == 2:
            miss["diff"] = changed_lines(*(compiler_of(each).sources(each) for each in requests))
    return misses


def distance(old: Request, new: Request) -> int:
    return _distance(_differences(old, new, {}))


def _reason(
    connection: sa.Connection, own: Any, miss: Miss, releases: dict[str, str]
) -> tuple[Difference, str | None]:
    """Also gives the key of the request that it was compared with."""
    if own.created_at < miss.asked_at:
        return Difference("evicted", "evicted"), None
    if not (request := small_request_of(own)):
        return _TOO_LARGE, None
    requests, uses = tables.requests.c, tables.uses.c
    namesakes = (
        sa.select(requests.key, requests.route, requests.body)
        .where(requests.kernel == own.kernel, requests.route == own.route)
        .where(requests.created_at < miss.asked_at)
        .order_by(requests.created_at.desc())
        .limit(_CANDIDATES)
    )
    was_used = sa.exists().where(uses.key == requests.key)
    wider = was_used.where(_under(uses.job, miss.job_prefix)) if miss.job_prefix else sa.true()
    # Another job's request may be nearer, and say nothing of what changed for this one.
    for whose in (was_used.where(uses.job == miss.job), wider) if miss.job else (wider,):
        rows = connection.execute(namesakes.where(whose))
        earlier = ((row.key, small_request_of(row)) for row in rows)
        found = {key: _differences(old, request, releases) for key, old in earlier if old}
        # With no name, only equal code is the same kernel.
        found = {k: v for k, v in found.items() if v and (own.kernel or "source" not in dict(v))}
        if found:
            nearest = min(found, key=lambda key: _distance(found[key]))
            return _in_one(found[nearest], miss.mode_set_by), nearest
    return _FIRST_SEEN, None


def _in_one(differences: list[Difference], mode_set_by: str) -> Difference:
    cause = f" (set by {mode_set_by.replace(',', ' and ')})" if mode_set_by else ""
    named = [text + cause if kind == "mode" else text for kind, text in differences[:_MAX_NAMED]]
    if len(differences) > _MAX_NAMED:
        named.append(f"and {len(differences) - _MAX_NAMED} more")
    return Difference(differences[0].kind if len(named) == 1 else "several", "; ".join(named))


def _under(label: sa.ColumnElement[str], prefix: str | None) -> sa.ColumnElement[bool]:
    # Not LIKE, which ignores case in SQLite.
    return sa.func.substr(label, 1, len(prefix)) == prefix if prefix else sa.true()


def _differences(old: Request, new: Request, releases: dict[str, str]) -> list[Difference]:
    if (compiler := compiler_of(new)).is_piece(old):
        return []
    found = of_assembly(old.assembly, new.assembly, compiler.name_in_misses, releases)
    return list(dict.fromkeys([*found, *compiler.differences(old, new)]))


def _distance(found: list[Difference]) -> int:
    """Other code is further than another setting, and moved lines are nearest of all."""
    return sum({"lines": 1, "source": 5}.get(kind, 2) for kind, _ in found)
