"""The recorded requests."""

import hashlib
import json
import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from cukiln_compilers.all_compilers import REQUEST_CLASSES, compiler_of
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.limits import MAX_BYTES_ON_A_LOOP, MAX_LISTED
from cukiln_core.mode import mode_name
from cukiln_core.requests import Key, Request
from cukiln_core.writers import is_uploader
from cukiln_server.db import tables
from cukiln_server.db.tables import Facets, Row, storable
from cukiln_server.large_request import LargeRequest, encoded
from cukiln_server.schemas import PurgeBody

_MAX_NAME = 500  # Postgres indexes at most 2,704 bytes
_requests, _runs, _uses = tables.requests.c, tables.runs.c, tables.uses.c
_KEYS = sa.select(_requests.key, _requests.bytecode_key, _requests.kernel)


class RequestKeys(NamedTuple):
    key: Key
    bytecode_key: Key
    kernel: str


def request_row(request: Request, own: Entry, entry: OutputEntry, now: float) -> Row:
    """Makes a request's row.

    `own` is the entry of the request's own stage, and `entry` that of its last.
    """
    names = compiler_of(request).kernel_names(request)
    return {
        **request.assembly._replace(host="").to_json(),  # the body holds the host
        "key": own.key,
        "route": request.route,
        "kernel": _name_of(request),
        "names": storable(" ".join(dict.fromkeys(names)).casefold()[:_MAX_NAME]),
        "body": body_of(request),
        "bytecode_key": entry.key,
        "cubin_sha256": hashlib.sha256(entry.main_output).hexdigest(),
        "cubin_bytes": len(entry.main_output),
        "created_at": now,
        "seconds": own.seconds,
        "writer": own.writer,
    }


def facets_of(request: Request) -> Facets:
    toolchain, target, mode = request.assembly[:3]
    return Facets(_name_of(request), request.route, target, mode_name(mode), toolchain)


def body_of(request: Request) -> bytes:
    return request.body if isinstance(request, LargeRequest) else zlib.compress(encoded(request))


def request_of(row: Any) -> Request:
    """Parses the request of a row that has `route` and `body`."""
    return REQUEST_CLASSES[row.route].from_json(json.loads(zlib.decompress(row.body)))


def small_request_of(row: Any) -> Request | None:
    """Parses a row's request, or gives None if it is so large that it would hold up hits."""
    (inflater := zlib.decompressobj()).decompress(row.body, 2 * MAX_BYTES_ON_A_LOOP)
    return request_of(row) if inflater.eof else None


def last_stages(connection: sa.Connection, keys: Sequence[Key]) -> dict[Key, Key]:
    """Gives the key of each recorded request's output entry."""
    query = sa.select(_requests.key, _requests.bytecode_key)
    chunks = (query.where(_requests.key.in_(chunk)) for chunk in tables.in_chunks(keys))
    return {key: last for chunk in chunks for key, last in connection.execute(chunk)}


def find_request(connection: sa.Connection, key: str) -> Request | None:
    query = sa.select(_requests.route, _requests.body).where(_requests.key == key)
    return request_of(row) if (row := connection.execute(query).first()) else None


def find_requests(connection: sa.Connection, keys: Sequence[Key]) -> list[Request]:
    """Gives the requests that are recorded and small, in the order of their keys."""
    query = sa.select(_requests.key, _requests.route, _requests.body)
    found = {
        row.key: small_request_of(row)
        for chunk in tables.in_chunks(keys)
        for row in connection.execute(query.where(_requests.key.in_(chunk)))
    }
    return [*filter(None, map(found.get, keys))]


def keys_of_kernel(connection: sa.Connection, request: Request) -> set[Key]:
    """Gives the keys of the newest requests that have this one's name and route."""
    query = sa.select(_requests.key).filter_by(kernel=_name_of(request), route=request.route)
    return set(connection.scalars(query.order_by(_requests.created_at.desc()).limit(MAX_LISTED)))


def most_used(connection: sa.Connection, job_label: str | None, limit: int) -> list[Row]:
    """Lists the most used requests, of one job or of all.

    Leaves out a second stage whose first is among them, since the two are one kernel.
    """

    def is_counted(uses: Any) -> Any:
        return ~uses.is_untrusted if job_label is None else uses.job == job_label

    first, its_uses = tables.requests.alias().c, tables.uses.alias().c
    has_a_used_first = sa.exists().where(
        first.bytecode_key == _requests.key,
        first.key != _requests.key,
        its_uses.key == first.key,
        is_counted(its_uses),
    )
    total = sa.func.sum(_uses["count"]).label("uses")
    query = (
        sa.select(*_requests["key", "bytecode_key", "kernel", "route", "target", "mode"], total)
        .join_from(tables.requests, tables.uses, _uses.key == _requests.key)
        .where(is_counted(_uses), ~has_a_used_first)
        .group_by(_requests.key)
        .order_by(total.desc(), _requests.key)
    )
    return [row._asdict() for row in connection.execute(query.limit(limit))]


def written_by(connection: sa.Connection, writer: str) -> list[Key]:
    return list(connection.scalars(sa.select(_requests.key).where(_requests.writer == writer)))


def was_uploaded(connection: sa.Connection, key: str) -> bool:
    return is_uploader(connection.scalar(sa.select(_requests.writer).where(_requests.key == key)))


def with_keys(connection: sa.Connection, keys: Sequence[Key]) -> list[RequestKeys]:
    chunks = (_KEYS.where(_requests.key.in_(chunk)) for chunk in tables.in_chunks(keys))
    return [RequestKeys(*row) for chunk in chunks for row in connection.execute(chunk)]


def matching(connection: sa.Connection, wanted: PurgeBody) -> list[RequestKeys]:
    """Gives the requests that a purge selects.

    Ignores the writer, which only the entries themselves can tell for sure.
    """
    query = _KEYS.where(*purge_conditions(wanted, _requests, _requests.assembler))
    if wanted.older_than is not None:
        moment = time.time() - wanted.older_than
        was_rebuilt = sa.exists().where(
            _runs.key == _requests.bytecode_key, _runs.failure.is_(None), _runs.ended_at >= moment
        )
        query = query.where(_requests.created_at < moment, ~was_rebuilt)
    return [RequestKeys(*row) for row in connection.execute(query)]


def purge_conditions(wanted: PurgeBody, columns: Any, compiler: Any) -> list[Any]:
    """Gives a purge's conditions but for age and writer, on a table that has `key` and `kernel`."""
    conditions = []
    if wanted.key is not None:
        conditions.append(columns.key == wanted.key)
    if wanted.kernel is not None:
        conditions.append(columns.kernel == wanted.kernel)
    if wanted.job is not None:
        conditions.append(columns.key.in_(keys_used_by(wanted.job)))
    if wanted.toolchain is not None:
        conditions.append(compiler.startswith(wanted.toolchain))
    return conditions


def keys_used_by(job_label: str) -> Any:
    return sa.select(_uses.key).where(_uses.job == job_label)


def keys_beginning(connection: sa.Connection, start: str, *others: sa.Table) -> list[Key]:
    """Gives two at most, from the requests and from any other tables that have keys."""
    queries = (
        sa.select(table.c.key).where(tables.begins(table.c.key, start)).distinct().limit(2)
        for table in (tables.requests, *others)
    )
    return [*{key for query in queries for key in connection.scalars(query)}][:2]


def purged_among(connection: sa.Connection, keys: Sequence[str]) -> set[Key]:
    query = sa.select(_requests.key).where(_requests.purged_at.is_not(None))
    chunks = (query.where(_requests.key.in_(chunk)) for chunk in tables.in_chunks(keys))
    return {key for chunk in chunks for key in connection.scalars(chunk)}


def uploads_by_writer(connection: sa.Connection, *conditions: Any) -> dict[str, int]:
    """Counts the recorded entries that clients have written, the busiest writer first."""
    query = sa.select(_requests.writer, sa.func.count()).where(*conditions)
    counts = connection.execute(query.group_by(_requests.writer).order_by(sa.func.count().desc()))
    return {writer: count for writer, count in counts if is_uploader(writer)}


def mark_purged(connection: sa.Connection, keys: Sequence[Key]) -> None:
    """Marks these requests as purged, and each that leads to one of their entries."""
    for chunk in tables.in_chunks(sorted(keys)):
        is_purged = _requests.key.in_(chunk) | _requests.bytecode_key.in_(chunk)
        connection.execute(tables.requests.update().where(is_purged).values(purged_at=time.time()))


def is_second_stage() -> sa.ColumnElement[bool]:
    first = tables.requests.alias().c
    return sa.exists().where(first.bytecode_key == _requests.key, first.key != _requests.key)


def shuffled(connection: sa.Connection, routes: list[str], limit: int) -> list[RequestKeys]:
    """Draws recorded requests at random.

    Leaves out second stages, which are verified with their first.
    """
    query = _KEYS.where(_requests.route.in_(routes), ~is_second_stage())
    query = query.order_by(sa.func.random()).limit(limit)
    return [RequestKeys(*row) for row in connection.execute(query)]


def _name_of(request: Request) -> str:
    return storable(request.kernel[:_MAX_NAME])
