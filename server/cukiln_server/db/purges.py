"""The log of purges."""

import time
import uuid
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from cukiln_core.requests import Key
from cukiln_server.db.tables import packed, purges, unpacked

_KEPT_SECONDS = 86_400


class Purge(NamedTuple):
    number: int
    epoch: str
    keys: list[Key]


def add_purge(connection: sa.Connection, keys: Collection[str]) -> None:
    """Raises IntegrityError if another server has just taken its number."""
    following = sa.select(sa.func.coalesce(sa.func.max(purges.c.number), 0) + 1)
    row = {"epoch": uuid.uuid4().hex, "purged": packed(keys)}
    connection.execute(
        purges.insert().values(number=following.scalar_subquery(), created_at=time.time(), **row)
    )


def purges_after(connection: sa.Connection, number: int) -> list[Purge]:
    rows = connection.execute(purges.select().where(purges.c.number > number).order_by("number"))
    return [Purge(row.number, row.epoch, unpacked(row.purged)) for row in rows]


def purges_after_epoch(connection: sa.Connection, epoch: str) -> list[Purge]:
    """Gives the purges after an epoch, or those of the last day if the log does not have it."""
    number = connection.scalar(sa.select(purges.c.number).where(purges.c.epoch == epoch))
    is_old = purges.c.created_at < time.time() - _KEPT_SECONDS
    last_old = sa.select(sa.func.max(purges.c.number)).where(is_old)
    return purges_after(connection, number or connection.scalar(last_old) or 0)


def forget_purges(connection: sa.Connection, before_number: int) -> None:
    """Deletes the purges before this number that are old enough for every server to have read."""
    is_old = purges.c.created_at < time.time() - _KEPT_SECONDS
    connection.execute(purges.delete().where(purges.c.number < before_number, is_old))
