"""Writes the statistics that the dashboard filters.

Each figure is summed over three spans: the minute, the hour and the UTC day. Jobs and kernels are
many, so it is also summed at several grains, each named for which of the two it tells apart.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any, Literal

import sqlalchemy as sa

from cukiln_core.replies import HITS, OUTCOMES
from cukiln_server.db import tables
from cukiln_server.db.rollups import DAY, HOUR, MICROSECONDS
from cukiln_server.db.tables import Facets

_MAX_KERNEL = 200  # Postgres indexes at most 2,704 bytes
KEPT_MINUTES = {1: 2 * DAY, HOUR: 40 * DAY}  # by span. Days follow `--retention-days`
FIGURES = (*OUTCOMES, "saved", "built")
_ROWS_AT_ONCE = 1000  # each is copied several times on its way to the database

# What a figure is about: a key, which may be empty, or the facets themselves.
Subject = str | Facets
# By minute, figure, job and subject. The figure is an outcome, or "built" in microseconds.
Served = Mapping[tuple[int, str, str, Subject], int]
# The names of "latency" are "outcome:upper bound", and those of "queue" ":upper bound".
Kind = Literal["reason", "latency", "queue"]
Counted = Mapping[tuple[int, Kind, str, str, Subject], int]  # by minute, kind, name, job, subject

_Place = tuple[Any, ...]  # a grain, a span, its first minute, and the facets


def add_usage(connection: sa.Connection, served: Served, counted: Counted) -> Counter[int]:
    """Adds a batch's figures to the sums.

    A hit brings only its key, so the rest is looked up. Gives microseconds saved, by minute.
    """
    known = _facets_and_costs(connection, {each[-1] for each in served} | {c[-1] for c in counted})
    figures: dict[_Place, Counter[str]] = defaultdict(Counter)
    counts, saved = Counter[_Place](), Counter[int]()
    for (minute, figure, job, subject), amount in served.items():
        facets, cost = known[subject]
        sums = {figure: amount, "saved": amount * cost if figure in HITS else 0}
        saved[minute] += sums["saved"]
        for place in _places(("neither", "job", "kernel", "both"), minute, job, facets):
            figures[place].update(sums)
    for (minute, kind, name, job, subject), times in counted.items():
        for place in _places(("neither", "job", "both"), minute, job, known[subject][0]):
            counts[*place, kind, name] += times
    wide = ((*at, *(sums[name] for name in FIGURES)) for at, sums in sorted(figures.items()))
    _add(connection, tables.usage, wide)
    _add(connection, tables.usage_counts, ((*at, count) for at, count in sorted(counts.items())))
    return +saved


def of_job(connection: sa.Connection, job_label: str) -> tuple[Counter[str], dict[str, int]] | None:
    """Gives its FIGURES and its reasons, over all that is kept. None if the label is unknown."""

    def chosen(columns: Any) -> Any:
        return (columns.grain == "job") & (columns.span == DAY) & (columns.job == job_label)

    usage, counts, misses = tables.usage.c, tables.usage_counts.c, tables.misses.c
    summing = sa.select(*(sa.func.sum(usage[name]) for name in FIGURES)).where(chosen(usage))
    sums = connection.execute(summing).one()
    if sums[0] is None and not connection.scalar(
        sa.exists().where(misses.job == job_label).select()
    ):
        return None
    reasons = sa.select(counts.name, sa.func.sum(counts["count"])).group_by(counts.name)
    found = connection.execute(reasons.where(chosen(counts), counts.kind == "reason"))
    figures = Counter({name: int(each or 0) for name, each in zip(FIGURES, sums, strict=True)})
    return figures, {name: int(count) for name, count in found}


def forget_details(connection: sa.Connection) -> None:
    for table in (tables.usage, tables.usage_counts):
        for span, kept in KEPT_MINUTES.items():
            is_old = (table.c.span == span) & (table.c.minute < time.time() // 60 - kept)
            grains = table.c.grain.in_(("neither", "job", "kernel", "both"))  # for the index
            connection.execute(table.delete().where(grains, is_old))


def _places(grains: Sequence[str], minute: int, job: str, facets: Facets) -> Iterator[_Place]:
    for grain, span in product(grains, (1, HOUR, DAY)):
        has_job, has_kernel = grain in ("job", "both"), grain in ("kernel", "both")
        apart = job if has_job else "", facets.kernel[:_MAX_KERNEL] if has_kernel else ""
        yield grain, span, minute // span * span, *apart, *facets[1:]


def _add(connection: sa.Connection, table: sa.Table, values: Iterator[tuple[Any, ...]]) -> None:
    rows = (dict(zip(table.c.keys(), each, strict=True)) for each in values)
    adding = tables.adding(connection, table)
    while chunk := [*islice(rows, _ROWS_AT_ONCE)]:
        connection.execute(adding, chunk)


def _facets_and_costs(
    connection: sa.Connection, subjects: set[Subject]
) -> dict[Subject, tuple[Facets, int]]:
    """Gives each subject's facets and cost.

    A cost is the microseconds that all the stages of a recorded request took.
    """
    first, second = tables.requests, tables.requests.alias()
    cost = first.c.seconds + sa.func.coalesce(second.c.seconds, 0)
    is_second_stage = (second.c.key == first.c.bytecode_key) & (second.c.key != first.c.key)
    facets = first.c["kernel", "route", "target", "mode", "assembler"]
    query = sa.select(first.c.key, cost, *facets).outerjoin_from(first, second, is_second_stage)
    known = {each: (each if isinstance(each, Facets) else Facets(), 0) for each in subjects}
    for chunk in tables.in_chunks([each for each in subjects if isinstance(each, str)]):
        for key, seconds, *found in connection.execute(query.where(first.c.key.in_(chunk))):
            known[key] = Facets(*found), round(seconds * MICROSECONDS)
    return known
