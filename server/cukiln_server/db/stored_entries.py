"""The index of the durable store: each entry's size and last use."""

import functools
import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from cukiln_core.entries import origin_of
from cukiln_core.requests import Key
from cukiln_server.db.tables import in_chunks, insert_for, stored_entries
from cukiln_server.db.toolchains import read_published, write_published

_RECONCILED = "store-reconciled"
_stored = stored_entries.c
_PAGE = 5000


def add_entries(connection: sa.Connection, entries: Mapping[Key, bytes]) -> None:
    upsert, now = _upsert(insert_for(connection)), time.time()
    rows = [
        {"key": key, "size": len(entry), **origin_of(entry)._asdict()}
        for key, entry in sorted(entries.items())
    ]
    if rows:
        connection.execute(upsert, [row | {"created_at": now, "used_at": now} for row in rows])


@functools.cache
def _upsert(dialects_insert: Any) -> Any:
    """Gives the statement that adds or updates an entry's row.

    It is made once, since that takes longer than to run it for an upload.
    """
    insert = dialects_insert(stored_entries)
    changed = {name: insert.excluded[name] for name in ("size", "writer", "created_at", "used_at")}
    return insert.on_conflict_do_update(index_elements=[_stored.key], set_=changed)


def mark_used(connection: sa.Connection, keys: Sequence[Key]) -> set[Key]:
    """Marks entries as just used, and gives the keys that are listed."""
    found: set[Key] = set()
    for chunk in in_chunks(sorted(keys)):
        update = stored_entries.update().where(_stored.key.in_(chunk)).values(used_at=time.time())
        found.update(connection.scalars(update.returning(_stored.key)))
    return found


def unlisted(connection: sa.Connection, keys: Sequence[Key]) -> list[Key]:
    listed = sizes_of(connection, keys)
    return [key for key in keys if key not in listed]


def sizes_of(connection: sa.Connection, keys: Sequence[Key]) -> dict[Key, int]:
    """Gives the size of each of these keys that is listed."""
    query = sa.select(_stored.key, _stored.size)
    queries = (query.where(_stored.key.in_(chunk)) for chunk in in_chunks(keys))
    return {key: size for each in queries for key, size in connection.execute(each)}


def remove_entries(connection: sa.Connection, keys: Sequence[Key]) -> None:
    for chunk in in_chunks(sorted(keys)):
        connection.execute(stored_entries.delete().where(_stored.key.in_(chunk)))


def total_bytes(connection: sa.Connection) -> int:
    return int(connection.scalar(sa.select(sa.func.sum(_stored.size))) or 0)


def least_recently_used(connection: sa.Connection, skipped: int) -> Iterable[tuple[Key, int]]:
    """Gives one page of the least recently used keys, each with its size."""
    query = sa.select(_stored.key, _stored.size).order_by(_stored.used_at, _stored.key)
    return [(key, size) for key, size in connection.execute(query.offset(skipped).limit(_PAGE))]


def oldest_and_newest(connection: sa.Connection, each: int) -> list[Key]:
    orders = _stored.used_at.asc(), _stored.created_at.desc()
    queries = (sa.select(_stored.key).order_by(order).limit(each) for order in orders)
    return [*{key for query in queries for key in connection.scalars(query)}]


def keys_after(connection: sa.Connection, key: str, created_before: float) -> list[Key]:
    """Gives one page of the keys after this one, in order."""
    query = sa.select(_stored.key).where(_stored.key > key, _stored.created_at < created_before)
    return list(connection.scalars(query.order_by(_stored.key).limit(_PAGE)))


def of_toolchain(connection: sa.Connection, prefix: str, created_before: float) -> list[Key]:
    is_chosen = _stored.compiler.startswith(prefix) & (_stored.created_at < created_before)
    return list(connection.scalars(sa.select(_stored.key).where(is_chosen)))


def written_by(connection: sa.Connection, writer: str) -> list[Key]:
    return list(connection.scalars(sa.select(_stored.key).where(_stored.writer == writer)))


def reconciled_at(connection: sa.Connection, url: str) -> float:
    """Says when the index was last made to match this store, or 0."""
    name, _, at = (read_published(connection, _RECONCILED) or b"").decode().partition(" ")
    return float(at) if name == _name_of(url) else 0


def set_reconciled(connection: sa.Connection, url: str, at: float) -> None:
    write_published(connection, _RECONCILED, f"{_name_of(url)} {at}".encode())


def _name_of(url: str) -> str:
    return hashlib.sha256(os.fsencode(url)).hexdigest()
