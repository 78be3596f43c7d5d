"""The SQL behind purging and verifying. Every method blocks, so call it from a thread."""

import contextlib
import time
import uuid
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from cukiln_server import tables
from cukiln_server.tables import purges
from cukiln_server.upkeep_schemas import PurgeBody

_KEY_BYTES = 32
_MOST_COLLISIONS = 10


class Purge(NamedTuple):
    number: int
    epoch: str
    keys: list[str]


class Built(NamedTuple):
    key: str
    bytecode_key: str
    kernel: str


class UpkeepRecord:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def matching(self, wanted: PurgeBody) -> list[Built]:
        requests, runs = tables.requests.c, tables.runs.c
        query = sa.select(requests.key, requests.bytecode_key, requests.kernel)
        if wanted.key is not None:
            query = query.where(requests.key == wanted.key)
        if wanted.kernel is not None:
            query = query.where(requests.kernel == wanted.kernel)
        if wanted.toolchain is not None:
            query = query.where(requests.assembler.startswith(wanted.toolchain))
        if wanted.older_than is not None:
            moment = time.time() - wanted.older_than
            was_rebuilt = sa.exists().where(
                runs.key == requests.bytecode_key, runs.failure.is_(None), runs.ended_at >= moment
            )
            query = query.where(requests.created_at < moment, ~was_rebuilt)
        with self._engine.connect() as connection:
            return [Built(*row) for row in connection.execute(query)]

    def shuffled(self, limit: int) -> list[Built]:
        """Leaves out second stages, which are checked with their source."""
        requests, sources = tables.requests.c, tables.requests.alias().c
        has_source = sa.exists().where(
            sources.bytecode_key == requests.key, sources.route == "source"
        )
        query = sa.select(requests.key, requests.bytecode_key, requests.kernel).where(~has_source)
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(sa.func.random()).limit(limit))
            return [Built(*row) for row in rows]

    def add_purge(self, keys: Collection[str]) -> None:
        following = sa.select(sa.func.coalesce(sa.func.max(purges.c.number), 0) + 1)
        insert = purges.insert().values(
            number=following.scalar_subquery(),
            epoch=uuid.uuid4().hex,
            purged=bytes.fromhex("".join(keys)),
            created_at=time.time(),
        )
        for left in reversed(range(_MOST_COLLISIONS)):
            collisions = [IntegrityError] if left else []  # another server took the number
            with contextlib.suppress(*collisions):
                with self._engine.begin() as connection:
                    connection.execute(insert)
                return

    def purges_after(self, number: int) -> list[Purge]:
        query = sa.select(purges).where(purges.c.number > number).order_by(purges.c.number)
        with self._engine.connect() as connection:
            return [Purge(r.number, r.epoch, _keys(r.purged)) for r in connection.execute(query)]


def _keys(packed: bytes) -> list[str]:
    return packed.hex(" ", _KEY_BYTES).split()
