"""Erases clients' source from SQL: the recorded requests, and the texts that quote them."""

import contextlib
import time
from collections.abc import Sequence

import sqlalchemy as sa

from cukiln_core.requests import Key
from cukiln_server.db import tables
from cukiln_server.db.database import Database
from cukiln_server.schemas import PurgeBody

_ERASED_LOG = "the log was purged"
_failures, _misses, _runs = tables.failures.c, tables.misses.c, tables.runs.c


def unrecorded_failures(connection: sa.Connection, wanted: PurgeBody) -> list[Key]:
    """Gives the keys of the requests that have never given an output.

    Their first stage may be stored.
    """
    is_recorded = sa.exists().where(tables.requests.c.key == _failures.key)
    query = sa.select(_failures.key).where(*_failures_matching(wanted), ~is_recorded)
    return [*filter(None, connection.scalars(query.distinct()))]


def erase_sources(database: Database, wanted: PurgeBody, keys: Sequence[Key]) -> None:
    """Deletes the purged requests, and every log and reason that quotes them.

    `keys` are those of the purged entries. A request that failed has none, but has a log.
    """
    with database.engine.execution_options(is_writing=True).begin() as connection:
        failed = tables.failures.delete().where(*_failures_matching(wanted))
        all_keys = {*keys, *connection.scalars(failed.returning(_failures.key))}
        erasing = tables.runs.update().where(_runs.failure.is_not(None)).values(failure=_ERASED_LOG)
        for chunk in tables.in_chunks(sorted(all_keys)):
            connection.execute(erasing.where(_runs.key.in_(chunk)))
        # Some runs belong to no known request, such as those of `cukiln verify`.
        if wanted.older_than is not None and wanted.conditions == {"older_than"}:
            connection.execute(erasing.where(_runs.ended_at < time.time() - wanted.older_than))
        for chunk in tables.in_chunks(sorted(filter(None, all_keys))):
            quotes_it = _misses.key.in_(chunk) | _misses.compared_with.in_(chunk)
            connection.execute(tables.misses.delete().where(quotes_it))
        for chunk in tables.in_chunks(sorted(keys)):
            connection.execute(tables.requests.delete().where(tables.requests.c.key.in_(chunk)))
    if database.engine.name == "sqlite":  # its log of recent writes still has the old pages
        with contextlib.closing(database.engine.raw_connection()) as outside_a_transaction:
            outside_a_transaction.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _failures_matching(wanted: PurgeBody) -> list[sa.ColumnElement[bool]]:
    conditions: list[sa.ColumnElement[bool]] = []
    if wanted.writer is not None:  # nobody has written an entry for a failure
        conditions.append(sa.false())
    if wanted.key is not None:
        conditions.append(_failures.key == wanted.key)
    if wanted.kernel is not None:
        conditions.append(_failures.kernel == wanted.kernel)
    if wanted.job is not None:
        conditions.append(_failures.job == wanted.job)
    if wanted.toolchain is not None:
        conditions.append(_failures.toolchain.startswith(wanted.toolchain))
    if wanted.older_than is not None:
        conditions.append(_failures.created_at < time.time() - wanted.older_than)
    return conditions
