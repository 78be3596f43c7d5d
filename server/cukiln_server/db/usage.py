"""Writes the statistics that the dashboard filters.

Each figure is summed over three spans: the minute, the hour and the UTC day. Jobs and kernels are
many, so it is also summed at several grains, each named for which of the two it tells apart.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal

import sqlalchemy as sa

from cukiln_core.replies import HITS, OUTCOMES, Outcome
from cukiln_server.db import tables
from cukiln_server.db.rollups import DAY, HOUR, MICROSECONDS

MAX_KERNEL = 200  # Postgres indexes at most 2,704 bytes
KEPT_MINUTES = {1: 2 * DAY, HOUR: 40 * DAY}  # by span. Days follow `--retention-days`
FIGURES = (*OUTCOMES, "saved", "built")
_ROWS_AT_ONCE = 1000  # each is copied several times on its way to the database

Served = Mapping[tuple[Outcome, str, str], int]  # by outcome, job and key; the key may be empty
# The names of "latency" are "outcome:upper bound", and those of "queue" ":upper bound".
Kind = Literal["reason", "latency", "queue"]
Counted = Mapping[tuple[Kind, str, str, str], int]  # by kind, name, job and key

_Place = tuple[Any, ...]  # a grain and the facets


def add_usage(connection: sa.Connection, served: Served, counted: Counted, now: float) -> int:
    """A hit brings only its key, so the rest is looked up here. Gives the microseconds saved."""
    recorded = _recorded(connection, [*{each[-1] for each in (*served, *counted)}])
    figures: dict[_Place, Counter[str]] = defaultdict(Counter)
    counts, saved = Counter[_Place](), 0
    for (outcome, job, key), times in served.items():
        facets, cost = recorded.get(key, _UNKNOWN)
        sums = {outcome: times, "saved": times * cost if outcome in HITS else 0}
        sums["built"] = times * cost if outcome == "compiled" else 0
        saved += sums["saved"]
        for grain in ("neither", "job", "kernel", "both"):
            figures[_place(grain, job, *facets)].update(sums)
    for (kind, name, job, key), times in counted.items():
        for grain in ("neither", "job", "both"):
            counts[*_place(grain, job, *recorded.get(key, _UNKNOWN)[0]), kind, name] += times
    wide = [(*at, *(sums[name] for name in FIGURES)) for at, sums in sorted(figures.items())]
    _add(connection, tables.usage, wide, now)
    narrow = [(*at, count) for at, count in sorted(counts.items())]
    _add(connection, tables.usage_counts, narrow, now)
    return saved


def forget_details(connection: sa.Connection) -> None:
    for table in (tables.usage, tables.usage_counts):
        for span, kept in KEPT_MINUTES.items():
            is_old = (table.c.span == span) & (table.c.minute < time.time() // 60 - kept)
            grains = table.c.grain.in_(("neither", "job", "kernel", "both"))  # for the index
            connection.execute(table.delete().where(grains, is_old))


_UNKNOWN = ("",) * 5, 0


def _place(grain: str, job: str, kernel: str, *others: str) -> _Place:
    has_job, has_kernel = grain in ("job", "both"), grain in ("kernel", "both")
    return grain, job if has_job else "", kernel[:MAX_KERNEL] if has_kernel else "", *others


def _add(
    connection: sa.Connection, table: sa.Table, rows: list[tuple[Any, ...]], now: float
) -> None:
    minute, names = int(now) // 60, table.c.keys()
    spread = (
        dict(zip(names, (grain, span, minute // span * span, *rest), strict=True))
        for span in (1, HOUR, DAY)
        for grain, *rest in rows
    )
    adding = tables.adding(connection, table)
    while chunk := [*islice(spread, _ROWS_AT_ONCE)]:
        connection.execute(adding, chunk)


def _recorded(connection: sa.Connection, keys: list[str]) -> dict[str, tuple[tuple[str, ...], int]]:
    """Each one's facets but the job, and the microseconds that all its stages took."""
    first, second = tables.requests, tables.requests.alias()
    cost = first.c.seconds + sa.func.coalesce(second.c.seconds, 0)
    is_second_stage = (second.c.key == first.c.bytecode_key) & (second.c.key != first.c.key)
    facets = first.c["kernel", "route", "target", "mode", "assembler"]
    query = sa.select(first.c.key, cost, *facets).outerjoin_from(first, second, is_second_stage)
    return {
        key: (tuple(facets), round(seconds * MICROSECONDS))
        for chunk in tables.in_chunks(keys)
        for key, seconds, *facets in connection.execute(query.where(first.c.key.in_(chunk)))
    }
