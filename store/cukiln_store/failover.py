"""Notices that a Redis has become a replica, to which open connections would stay attached."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ReadOnlyError, RedisError

from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_store.redis_checks import PROBED_NAME

logger = logging.getLogger("cukiln.store")

_PROBE_SECONDS = 1.0


async def follow_failovers(url: str, reconnect: Callable[[], Awaitable[object]]) -> None:
    """Calls `reconnect` once the address leads to a primary again."""
    limits: dict[str, Any] = dict.fromkeys(
        ("socket_timeout", "socket_connect_timeout"), HEARTBEAT_SECONDS
    )
    was_replica = False
    async with Redis.from_url(url, **limits) as probe:
        while True:
            with contextlib.suppress(RedisError):
                try:
                    await probe.delete(PROBED_NAME)  # a write, which a full Redis takes too
                except ReadOnlyError:
                    if not was_replica:
                        logger.warning("a Redis has become a replica; waiting for its primary")
                    was_replica = True
                    await probe.connection_pool.disconnect()
                else:
                    if was_replica:
                        await reconnect()
                    was_replica = False
            await asyncio.sleep(_PROBE_SECONDS)


def database_of(redis: Redis) -> int:
    """Gives the number of a connection's database.

    Publish and subscribe ignore it, so a channel's name must hold it.
    """
    return int(redis.connection_pool.connection_kwargs.get("db") or 0)
