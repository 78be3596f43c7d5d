"""Connects to Redis, and checks at start that the instances named in the settings can serve."""

import contextlib
import logging
import re
from typing import Any

import redis
from redis.asyncio import BlockingConnectionPool, Redis

from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import HEARTBEAT_SECONDS, MAX_OUTPUT_BYTES, SILENCE_SECONDS
from cukiln_store.redis_checks import RedisRole, check_redis

logger = logging.getLogger("cukiln.server")

_CONNECTIONS = 32
_BUFFER_LIMIT = "client-output-buffer-limit"


def connect(url: str) -> Redis:
    # Bounded waits, so that a stalled Redis is a miss well before a client gives up on us.
    limits = dict.fromkeys(
        ("timeout", "socket_timeout", "socket_connect_timeout"), HEARTBEAT_SECONDS
    )
    return Redis.from_pool(
        BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS, **limits)
    )


def check_external(cache_url: str, queue_url: str) -> None:
    """Refuses what could never work, and warns of what would work badly."""
    cache, queue = _describe("cache", cache_url), _describe("queue", queue_url)
    if queue.get("maxmemory") and queue["maxmemory_policy"] != "noeviction":
        raise ConfigurationError(
            "the queue's Redis may evict jobs: set its maxmemory-policy to noeviction"
        )
    if cache.get("maxmemory") and not (policy := cache["maxmemory_policy"]).startswith("allkeys"):
        logger.warning(
            "the cache's Redis has the policy %s, so it will take no entry once it is full: "
            "set its maxmemory-policy to allkeys-lru",
            policy,
        )
    found = re.search(r"pubsub (\d+)", queue.get(_BUFFER_LIMIT, ""))
    if found and 0 < int(found[1]) < MAX_OUTPUT_BYTES:
        logger.warning(
            "the queue's Redis will cut off the news of a large entry, which delays its clients: "
            'set its %s to "pubsub 256mb 0 0"',
            _BUFFER_LIMIT,
        )


def _describe(role: RedisRole, url: str) -> dict[str, Any]:
    name = f"the {role}'s Redis"
    limits = {"socket_timeout": SILENCE_SECONDS, "socket_connect_timeout": SILENCE_SECONDS}
    said: dict[str, Any] = {}
    try:
        with redis.Redis.from_url(url, **limits) as connection:
            check_redis(connection, role)
            with contextlib.suppress(redis.ResponseError):  # an ACL may withhold these
                said |= connection.info()
                said |= connection.config_get(_BUFFER_LIMIT)
    except (redis.RedisError, TypeError, ValueError) as error:  # the last two: a URL's options
        raise ConfigurationError(f"cannot use {name}: {error}") from None
    if said.get("cluster_enabled"):
        raise ConfigurationError(f"{name} is in cluster mode, which cuKiln cannot use")
    return said
