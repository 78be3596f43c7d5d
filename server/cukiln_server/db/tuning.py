"""The tuning records."""

import json
import time
from collections.abc import Sequence

import sqlalchemy as sa

from cukiln_core.limits import MAX_LISTED
from cukiln_core.requests import Key
from cukiln_core.tuning import TuningRecord
from cukiln_core.values import Json, canonical_json
from cukiln_server.db.requests import keys_used_by, purge_conditions
from cukiln_server.db.tables import in_chunks, insert_for, storable, tuning_records
from cukiln_server.schemas import PurgeBody

_records = tuning_records.c
_BODIES = sa.select(_records.key, _records.body)


def find_records(connection: sa.Connection, keys: Sequence[Key]) -> dict[Key, Json]:
    queries = (_BODIES.where(_records.key.in_(chunk)) for chunk in in_chunks(keys))
    return {key: json.loads(body) for each in queries for key, body in connection.execute(each)}


def used_records(connection: sa.Connection, job_label: str | None) -> dict[Key, Json]:
    """Gives the newest records that a job has used, or the newest of all."""
    query = (
        _BODIES if job_label is None else _BODIES.where(_records.key.in_(keys_used_by(job_label)))
    )
    newest = query.order_by(_records.created_at.desc()).limit(MAX_LISTED)
    return {key: json.loads(body) for key, body in connection.execute(newest)}


def add_record(
    connection: sa.Connection, key: Key, record: TuningRecord, replaces_before: float
) -> tuple[Json, bool]:
    """Gives the record that now stands, and whether it has replaced another."""
    row = {
        "kernel": storable(record.kernel),
        "compiler": record.compiler,
        "body": canonical_json(record.to_json()).decode(),
        "created_at": time.time(),
    }
    is_replaced = (_records.key == key) & (_records.created_at < replaces_before)
    has_replaced = connection.execute(tuning_records.update().where(is_replaced), row).rowcount
    insert = insert_for(connection)(tuning_records).values(key=key, **row)
    connection.execute(insert.on_conflict_do_nothing())
    return find_records(connection, [key]).get(key), bool(has_replaced)


def matching_records(connection: sa.Connection, wanted: PurgeBody) -> list[Key]:
    if wanted.writer is not None:  # a record is no code, and names no writer
        return []
    query = sa.select(_records.key).where(*purge_conditions(wanted, _records, _records.compiler))
    if wanted.older_than is not None:
        query = query.where(_records.created_at < time.time() - wanted.older_than)
    return list(connection.scalars(query))


def delete_records(connection: sa.Connection, keys: Sequence[Key]) -> None:
    for chunk in in_chunks(keys):
        connection.execute(tuning_records.delete().where(_records.key.in_(chunk)))
