"""The log of purges."""

import time
import uuid
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from cukiln_core.keys import Key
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


def forget_purges(connection: sa.Connection, before_number: int) -> None:
    """Only old ones, which every running server has read."""
    is_old = purges.c.created_at < time.time() - _KEPT_SECONDS
    connection.execute(purges.delete().where(purges.c.number < before_number, is_old))
