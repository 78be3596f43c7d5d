"""Explains each miss from the SQL record, and reads the explanations back. Everything blocks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from cukiln_server import tables
from cukiln_server.columns import request_of, storable
from cukiln_server.differences import Difference, differences

_CANDIDATES = 50
_MOST_NAMED = 3
_CHURN_COMPILES = 5
_CHURN_WINDOW = 5000
_FIRST_SEEN = Difference("first seen", "first seen")
_UNEXPLAINED = Difference("several", "it cannot be compared with the earlier requests")


class Miss(NamedTuple):
    key: str
    asked_at: float
    job: str


def explained(connection: sa.Connection, misses: Sequence[Miss]) -> Iterator[dict[str, Any]]:
    """Rows for the table. Call it once the requests that missed have been written."""
    requests = tables.requests
    releases = {row.identity: row.release for row in connection.execute(tables.assemblers.select())}
    for miss in misses:
        if own := connection.execute(requests.select().where(requests.c.key == miss.key)).first():
            try:
                kind, reason = _reason(connection, own, miss.asked_at, releases)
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
    connection: sa.Connection, keys: list[str], kernel: str | None, job: str | None, limit: int
) -> dict[str, Any]:
    """The newest misses that match, and the constants among them that keep changing."""
    misses = tables.misses.c
    query = tables.misses.select().order_by(misses.created_at.desc())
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


def _reason(
    connection: sa.Connection, own: Any, asked_at: float, releases: dict[str, str]
) -> Difference:
    if own.created_at < asked_at:
        return Difference("evicted", "evicted")
    requests = tables.requests.c
    earlier = connection.execute(
        sa.select(requests.route, requests.body)
        .where(requests.kernel == own.kernel, requests.route == own.route)
        .where(requests.created_at < asked_at)
        .order_by(requests.created_at.desc())
        .limit(_CANDIDATES)
    )
    request = request_of(own)
    found = [differences(request_of(row), request, releases) for row in earlier]
    if not own.kernel:  # with no name, only equal code is the same kernel
        found = [each for each in found if "source" not in dict(each)]
    if not (nearest := min(filter(None, found), key=_distance, default=None)):
        return _FIRST_SEEN
    if len(nearest) == 1:
        return nearest[0]
    more = f"; and {len(nearest) - _MOST_NAMED} more" * (len(nearest) > _MOST_NAMED)
    return Difference("several", "; ".join(text for _, text in nearest[:_MOST_NAMED]) + more)


def _distance(found: list[Difference]) -> int:
    """Other code is further than another setting, and moved lines are nearest of all."""
    return sum({"lines": 1, "source": 5}.get(kind, 2) for kind, _ in found)
