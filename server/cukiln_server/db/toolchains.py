"""The toolchains that workers have offered, and what they have published."""

import hashlib
import zlib
from collections.abc import Mapping

import sqlalchemy as sa

from cukiln_server.db.tables import insert_for, published, toolchains


def read_toolchains(connection: sa.Connection) -> dict[str, float]:
    """Gives the time at which each toolchain last was a worker's own, by its JSON."""
    return {row.body: row.default_at for row in connection.execute(toolchains.select())}


def write_toolchains(connection: sa.Connection, seen: Mapping[str, float]) -> None:
    for body, default_at in sorted(seen.items()):
        row = {"sha256": hashlib.sha256(body.encode()).hexdigest(), "body": body}
        insert = insert_for(connection)(toolchains).values(default_at=default_at, **row)
        connection.execute(
            insert.on_conflict_do_update(index_elements=["sha256"], set_={"default_at": default_at})
        )


def read_published(connection: sa.Connection, topic: str) -> bytes | None:
    content = connection.scalar(sa.select(published.c.content).where(published.c.topic == topic))
    return zlib.decompress(content) if content else None


def write_published(connection: sa.Connection, topic: str, content: bytes) -> None:
    insert = insert_for(connection)(published).values(topic=topic, content=zlib.compress(content))
    newer = {"content": insert.excluded.content}
    connection.execute(insert.on_conflict_do_update(index_elements=["topic"], set_=newer))
