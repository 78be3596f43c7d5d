"""Finds and describes recorded requests and their entries. Every function blocks."""

import contextlib
import re
from typing import Any, get_args

import sqlalchemy as sa

from cukiln_compilers.all_compilers import BY_ROUTE, compiler_of
from cukiln_compilers.checks.report import Findings, Placement
from cukiln_compilers.cubin import register_counts
from cukiln_core.entries import CachedResult
from cukiln_core.mode import MODES
from cukiln_core.requests import REAL_OR_VIRTUAL_TARGET_PATTERN
from cukiln_server.dashboard.view import View
from cukiln_server.db import tables
from cukiln_server.db.requests import (
    find_request,
    find_requests,
    is_second_stage,
    keys_used_by,
    uploads_by_writer,
)
from cukiln_server.db.tables import Row, rows_of

KEY_START = "[0-9a-f]{4,64}"
_HISTORY = 50
_MAX_FACT = 2000
_SECOND_ROUTES = [each.next_stage.route for each in BY_ROUTE.values() if each.next_stage]
_MODES = {name.casefold(): name for name in MODES}

_requests, _runs, _misses, _uses = (
    t.c for t in (tables.requests, tables.runs, tables.misses, tables.uses)
)
_last = tables.requests.alias().c
_LAST_WRITER = sa.select(_last.writer).where(_last.key == _requests.bytecode_key).scalar_subquery()
_FACTS = [
    *(column for column in _requests if column.name not in ("body", "names")),
    _LAST_WRITER.label("last_writer"),
]


def search(connection: sa.Connection, view: View) -> Row:
    """Gives a page of recorded requests.

    A search covers all time. A kernel compiled from source is listed once, by its source.
    """
    query = sa.select(*_FACTS).where(*view.matching(_requests, but=("job",)))
    if "job" in view.filters:
        query = query.where(_requests.key.in_(keys_used_by(view.filters["job"])))
    if writer := view.more.get("writer"):
        query = query.where((_requests.writer == writer) | (writer == _LAST_WRITER))
    text = view.more.get("text", "").strip().casefold()
    is_listed = _requests.route.not_in(_SECOND_ROUTES) | ~is_second_stage()
    if text:
        query = query.where((_by_name(text) & is_listed) | _by_key(text))
    else:
        query = query.where(view.during(_requests.created_at), is_listed)
    page = view.page(connection, query, _requests.created_at.desc(), _requests.key)
    for row in page["rows"]:
        row["facts"] = _facts(connection, row["key"])
    return page


def uploaders(connection: sa.Connection, view: View) -> dict[str, int]:
    chosen = [view.during(_requests.created_at), *view.matching(_requests, but=("job",))]
    if "job" in view.filters:
        chosen.append(_requests.key.in_(keys_used_by(view.filters["job"])))
    return uploads_by_writer(connection, *chosen)


def entry(connection: sa.Connection, key: str) -> Row:
    [found] = rows_of(connection, sa.select(*_FACTS).where(_requests.key == key))
    runs = sa.select(tables.runs).where(_runs.key.in_([key, found["bytecode_key"]]))
    firsts = sa.select(_requests.key, _requests.kernel).where(_requests.key != key)
    lists = {
        "runs": runs.order_by(_runs.ended_at.desc()),
        "uses": tables.uses.select().where(_uses.key == key).order_by(_uses.last_used_at.desc()),
        "misses": tables.misses.select()
        .where(_misses.key == key)
        .order_by(_misses.created_at.desc()),
        "made_from": firsts.where(_requests.bytecode_key == key).order_by(
            _requests.created_at.desc()
        ),
    }
    found |= {name: rows_of(connection, query.limit(_HISTORY)) for name, query in lists.items()}
    shows_its_first = found["route"] == "bytecode" and found["made_from"]
    found["source_key"] = found["made_from"][0]["key"] if shows_its_first else key
    has_source = found["route"] != "bytecode" or bool(found["made_from"])
    found |= {"facts": _facts(connection, found["source_key"]), "has_source": has_source}
    return found | {"most_listed": _HISTORY}


def sources(connection: sa.Connection, key: str) -> dict[str, str]:
    request = find_request(connection, key)
    return compiler_of(request).sources(request) if request else {}


def contents_of(cached: CachedResult, from_source: CachedResult | None) -> Row:
    first, final = (from_source or cached).intermediate, cached.final
    is_cutile = first is not None and "findings" in first.details
    findings = first.details.get("findings") if first else None
    reports = [Findings.from_json(found, {}).report for found in findings or ()]
    checks = [{name: getattr(each, name) for name in get_args(Placement)} for each in reports]
    return {
        "flags": final.flags,
        "log": final.log,
        "registers": max(register_counts(final.outputs.get("cubin", b"")), default=None),
        "load_check": final.load_check,
        "checks": checks if is_cutile else None,  # only its frontend's entry knows
        "bytecode_bytes": len(first.content) if first and is_cutile else None,
        "writer": (cached.intermediate or final).writer,
        "last_writer": final.writer,
        "outputs": [name for name, output in final.outputs.items() if output],
        "stored_bytes": len(cached.to_bytes()),
    }


def _facts(connection: sa.Connection, key: Any) -> dict[str, str]:
    for request in find_requests(connection, [key]):
        # A request's values may have any shape.
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            facts = compiler_of(request).facts(request)
            return {heading: text[:_MAX_FACT] for heading, text in facts.items()}
    return {}


def _by_name(text: str) -> sa.ColumnElement[bool]:
    """Matches part of a name, or a whole mode, target, route or compiler."""
    # The limit keeps the comparison outside, where it is made once for each name.
    names = sa.select(_requests.names).distinct().limit(2**31 - 1).subquery().c.names
    found = _requests.names.in_(sa.select(names).where(names.contains(text, autoescape=True)))
    if text in _MODES:
        return found | (_requests.mode == _MODES[text])
    if re.match(REAL_OR_VIRTUAL_TARGET_PATTERN, text):
        return found | (_requests.target == text)
    # The routes of one compiler share its title, such as "torch.compile" or "cuTile".
    routes = [route for route, each in BY_ROUTE.items() if text in (route, each.title.casefold())]
    return found | _requests.route.in_(routes) if routes else found


def _by_key(start: str) -> sa.ColumnElement[bool]:
    return tables.begins(_requests.key, start) if re.fullmatch(KEY_START, start) else sa.false()
