"""Explains each miss from the SQL record, and reads the explanations back."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from cukiln_compilers.differences import Difference, of_assembly
from cukiln_compilers.registry import compiler_of
from cukiln_core.requests import Request
from cukiln_server.db import tables
from cukiln_server.db.requests import small_request_of
from cukiln_server.db.tables import storable

_CANDIDATES = 50
_MAX_NAMED = 3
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


def explained(connection: sa.Connection, misses: Sequence[Miss]) -> Iterator[dict[str, Any]]:
    """Rows for the table. Call it once the requests that missed have been written."""
    requests = tables.requests
    releases = {row.identity: row.release for row in connection.execute(tables.assemblers.select())}
    for miss in misses:
        if own := connection.execute(requests.select().where(requests.c.key == miss.key)).first():
            try:
                kind, reason = _reason(connection, own, miss, releases)
            except (AttributeError, LookupError, TypeError, ValueError):
                kind, reason = _UNEXPLAINED  # a request's values may have any shape
            yield {
                "key": miss.key,
                "created_at": miss.asked_at,
                "kernel": own.kernel,
                "job": miss.job,
                "kind": kind,
                "reason": storable(reason),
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
    constants = connection.execute(query.where(misses.kind == "constant").limit(_CHURN_WINDOW))
    changing = Counter(
        (row.kernel, re.findall("`(.*?)`", row.reason, re.S)[0]) for row in constants
    )
    return {
        "misses": [row._asdict() for row in connection.execute(query.limit(limit))],
        "churn": [
            {"kernel": name, "constant": constant, "compiles": compiles}
            for (name, constant), compiles in changing.most_common()
            if compiles >= _CHURN_COMPILES
        ],
    }


def misses_by_kind(connection: sa.Connection) -> dict[str, int]:
    query = sa.select(tables.misses.c.kind, sa.func.count()).group_by(tables.misses.c.kind)
    return {row[0]: row[1] for row in connection.execute(query)}


def distance(old: Request, new: Request) -> int:
    return _distance(_differences(old, new, {}))


def _reason(
    connection: sa.Connection, own: Any, miss: Miss, releases: dict[str, str]
) -> Difference:
    if own.created_at < (asked_at := miss.asked_at):
        return Difference("evicted", "evicted")
    if not (request := small_request_of(own)):
        return _TOO_LARGE
    requests, uses = tables.requests.c, tables.uses.c
    is_own = sa.exists().where(uses.key == requests.key, _under(uses.job, miss.job_prefix))
    earlier = connection.execute(
        sa.select(requests.route, requests.body)
        .where(requests.kernel == own.kernel, requests.route == own.route)
        .where(requests.created_at < asked_at, is_own if miss.job_prefix else sa.true())
        .order_by(requests.created_at.desc())
        .limit(_CANDIDATES)
    )
    comparable = filter(None, map(small_request_of, earlier))
    found = [_differences(each, request, releases) for each in comparable]
    if not own.kernel:  # with no name, only equal code is the same kernel
        found = [each for each in found if "source" not in dict(each)]
    if not (nearest := min(filter(None, found), key=_distance, default=None)):
        return _FIRST_SEEN
    if len(nearest) == 1:
        return nearest[0]
    named = [text for _, text in nearest[:_MAX_NAMED]]
    if len(nearest) > _MAX_NAMED:
        named.append(f"and {len(nearest) - _MAX_NAMED} more")
    return Difference("several", "; ".join(named))


def _under(label: sa.ColumnElement[str], prefix: str | None) -> sa.ColumnElement[bool]:
    # Not LIKE, which ignores case in SQLite.
    return sa.func.substr(label, 1, len(prefix)) == prefix if prefix else sa.true()


def _differences(old: Request, new: Request, releases: dict[str, str]) -> list[Difference]:
    found = of_assembly(old.assembly, new.assembly, releases)
    return list(dict.fromkeys([*found, *compiler_of(new).differences(old, new)]))


def _distance(found: list[Difference]) -> int:
    """Other code is further than another setting, and moved lines are nearest of all."""
    return sum({"lines": 1, "source": 5}.get(kind, 2) for kind, _ in found)
