"""Writes a reason for each request that was not a hit, and reads the reasons back."""

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from cukiln_compilers.all_compilers import compiler_of
from cukiln_compilers.differences import Difference, changed_lines
from cukiln_core.replies import Outcome
from cukiln_core.requests import Request
from cukiln_server.db import program_runs, tables
from cukiln_server.db.miss_reasons import MissReasons
from cukiln_server.db.requests import find_requests
from cukiln_server.db.tables import Facets, Row, storable

_EDITS, _MAX_DIFFS = ("source", "several"), 50
_CHURN_COMPILES = 5
_CHURN_WINDOW = 5000
_JOINED = Difference("joined", "another request was already compiling it")

_misses = tables.misses.c


class Miss(NamedTuple):
    outcome: Outcome | Literal["failed"]
    facets: Facets
    job: str
    key: str = ""  # a fallback has none, nor has a failure that only the client saw
    stated: Difference | None = None  # without it, the request is compared with earlier ones
    times: int = 1
    asked_at: float = 0
    job_prefix: str | None = None  # of an untrusted token, which is told only of its own requests
    mode_set_by: str = ""  # the names of the client's variables, with commas
    counted_at: float = 0  # set by the write buffer, to the moment at which its outcome counts


def add_misses(connection: sa.Connection, misses: Sequence[Miss], purged: Collection[str]) -> None:
    """Records each miss with its reason.

    Call it once their requests have been written. Those that are alike share a row.
    """
    reasons, rows = MissReasons(connection, purged), dict[object, Row]()
    for miss in misses:
        # Two compiles of one key have a reason each.
        moment = miss.counted_at if miss.outcome == "compiled" else miss.counted_at // 60
        if row := rows.get(alike := (*miss[:5], moment)):
            row["count"] += miss.times
            continue
        (kind, reason), nearest = _reason_of(miss, reasons)
        row = {"key": miss.key, "job": miss.job, "outcome": miss.outcome, "count": miss.times}
        row |= {"kind": kind, "reason": storable(reason), "compared_with": nearest}
        rows[alike] = row | miss.facets._asdict() | {"created_at": miss.counted_at}
    connection.execute(tables.misses.insert(), [*rows.values()])


def _reason_of(miss: Miss, reasons: MissReasons) -> tuple[Difference, str | None]:
    if miss.stated:
        return miss.stated, None
    found = reasons.explain(miss.key, miss.asked_at, miss.job, miss.job_prefix, miss.mode_set_by)
    # The server that saw it built may record the request later than this one, or earlier.
    if not found or (miss.outcome == "joined" and found[0].kind == "evicted"):
        return _JOINED, None
    return found


def newest(
    connection: sa.Connection,
    key_starts: list[str],
    kernel: str | None,
    job: str | None,
    limit: int,
    job_prefix: str | None,
) -> Row:
    """Gives the newest misses that match, and the constants among them that keep changing."""
    query = tables.misses.select().where(tables.under_prefix(_misses.job, job_prefix))
    query = query.order_by(_misses.created_at.desc(), _misses.id.desc())
    if key_starts:
        query = query.where(sa.or_(*(tables.begins(_misses.key, each) for each in key_starts)))
    for column, wanted in ((_misses.kernel, kernel), (_misses.job, job)):
        if wanted is not None:
            query = query.where(column == wanted)
    rows = tables.rows_of(connection, query.limit(limit))
    return {"misses": rows, "churn": churn_among(connection, query)}


def of_run(connection: sa.Connection, run: Row) -> dict[str, Row]:
    """Gives the miss of each key that the run has had compiled, or has joined."""
    keys = {each["key"] for each in run["compiles"] if each["outcome"] in ("compiled", "joined")}
    query = tables.misses.select().where(_misses.outcome != "failed")
    rows = [
        row
        for chunk in tables.in_chunks([*filter(None, keys)])
        for row in program_runs.rows_during(connection, run, query.where(_misses.key.in_(chunk)))
    ]
    found: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: (row["seconds_outside"], row["kind"] == "joined")):
        found.setdefault(row["key"], row)
    return found


def churn_among(connection: sa.Connection, misses: Any) -> list[Row]:
    """Gives the constants that keep changing, among the first of these misses."""
    query = misses.with_only_columns(*_misses["kernel", "reason", "key"])
    query = query.where(_misses.kind == "constant").limit(_CHURN_WINDOW)
    return churn_of(tables.rows_of(connection, query))


def churn_of(misses: Sequence[Row]) -> list[Row]:
    """Finds the constants that keep changing, among misses that are all of the kind `constant`."""
    by_key = {each["key"]: (each["kernel"], each["reason"].split("`")[1]) for each in misses}
    return [
        {"kernel": name, "constant": constant, "compiles": compiles}
        for (name, constant), compiles in Counter(by_key.values()).most_common()
        if compiles >= _CHURN_COMPILES
    ]


def with_diffs(connection: sa.Connection, misses: list[Row]) -> list[Row]:
    """Gives the newest edits their changed lines, which are source."""
    edits = (each for each in misses if each["compared_with"] and each["kind"] in _EDITS)
    for miss in islice(edits, _MAX_DIFFS):
        requests = find_requests(connection, [miss["compared_with"], miss["key"]])
        if len(requests) == 2 and _is_an_edit(*requests):
            miss["diff"] = changed_lines(*(compiler_of(each).sources(each) for each in requests))
    return misses


def _is_an_edit(old: Request, new: Request) -> bool:
    """Says whether a diff of the two requests is worth showing.

    If only constants changed, the reason says more than the lines of an IR would.
    """
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        kinds = {each.kind for each in compiler_of(new).differences(old, new)}
        return "source" in kinds or "constant" not in kinds
    return False
