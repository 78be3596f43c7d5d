"""What the dashboard reads from SQL. Every function blocks."""

import re
import time
from collections import defaultdict
from typing import Literal

import sqlalchemy as sa

from cukiln_compilers.registry import REQUEST_CLASSES
from cukiln_core.mode import MODES
from cukiln_core.replies import OUTCOMES, Outcome, hit_rate
from cukiln_core.requests import REAL_OR_VIRTUAL_TARGET_PATTERN
from cukiln_server.db import tables
from cukiln_server.db.rollups import DAY, HOUR
from cukiln_server.db.tables import Row

Period = Literal["hour", "day", "month"]
_STEPS = {"hour": (1, 60), "day": (HOUR, 24), "month": (DAY, 31)}  # minutes in each, and how many
LISTED = 10
_HISTORY = 50
PAGE = 50

_requests, _runs, _misses = tables.requests.c, tables.runs.c, tables.misses.c
_FACTS = [column for column in _requests if column.name != "body"]


def series(connection: sa.Connection, period: Period) -> list[Row]:
    span, steps = _STEPS[period]
    first = (int(time.time()) // 60 // span - steps + 1) * span
    counts = (tables.counts if span == 1 else tables.rollups).c
    query = sa.select(counts.minute, counts.name, counts["count"]).where(
        counts.kind == "outcome",
        counts.minute >= first,
        sa.true() if span == 1 else counts.span == span,
    )
    found: dict[int, dict[Outcome, int]] = defaultdict(lambda: dict.fromkeys(OUTCOMES, 0))
    for minute, outcome, count in connection.execute(query):
        found[minute][outcome] = count
    return [
        {"at": minute * 60, "outcomes": found[minute], "hit_rate": hit_rate(found[minute])}
        for minute in range(first, first + steps * span, span)
    ]


def costliest(connection: sa.Connection) -> list[Row]:
    seconds = sa.func.sum(_requests.seconds).label("seconds")
    query = sa.select(_requests.kernel, sa.func.count().label("entries"), seconds)
    return _rows(
        connection, query.group_by(_requests.kernel).order_by(seconds.desc()).limit(LISTED)
    )


def search(connection: sa.Connection, text: str, offset: int) -> list[Row]:
    """Gives one row more than a page if there is another page."""
    query = sa.select(*_FACTS).where(_matching(text) if text else sa.true())
    newest = query.order_by(_requests.created_at.desc(), _requests.key)
    return _rows(connection, newest.offset(offset).limit(PAGE + 1))


def _matching(text: str) -> sa.ColumnElement[bool]:
    """Each test is one that an index answers, or that the newest rows soon meet."""
    if text in MODES or text in REQUEST_CLASSES or re.match(REAL_OR_VIRTUAL_TARGET_PATTERN, text):
        return sa.or_(
            *(column == text for column in _requests["target", "mode", "route", "kernel"])
        )
    # The limit keeps the comparison outside, where it is made once for each name.
    names = sa.select(_requests.kernel).distinct().limit(2**31 - 1).subquery().c.kernel
    is_named = _requests.kernel.in_(sa.select(names).where(names.icontains(text, autoescape=True)))
    if not re.fullmatch("[0-9a-f]{1,64}", text):
        return is_named
    return is_named | _requests.key.between(text.ljust(64, "0"), text.ljust(64, "f"))


def entry(connection: sa.Connection, key: str) -> Row | None:
    if not (found := _rows(connection, sa.select(*_FACTS).where(_requests.key == key))):
        return None
    uses = tables.uses.c
    runs = sa.select(tables.runs).where(_runs.key.in_([key, found[0]["bytecode_key"]]))
    history = {
        "runs": runs.order_by(_runs.ended_at.desc()),
        "uses": sa.select(tables.uses).where(uses.key == key).order_by(uses.last_used_at.desc()),
        "misses": sa.select(tables.misses)
        .where(_misses.key == key)
        .order_by(_misses.created_at.desc()),
    }
    return found[0] | {
        name: _rows(connection, query.limit(_HISTORY)) for name, query in history.items()
    }


def _rows(connection: sa.Connection, query: sa.Executable) -> list[Row]:
    return [row._asdict() for row in connection.execute(query)]
