"""Connects to Redis, and checks at start that the instances named in the settings can serve."""

import contextlib

import redis
from redis.asyncio import BlockingConnectionPool, Redis

from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import HEARTBEAT_SECONDS, SILENCE_SECONDS

_CONNECTIONS = 32


def connect(url: str) -> Redis:
    # Bounded waits, so that a stalled Redis is a miss well before a client gives up on us.
    limits = dict.fromkeys(
        ("timeout", "socket_timeout", "socket_connect_timeout"), HEARTBEAT_SECONDS
    )
    return Redis.from_pool(
        BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS, **limits)
    )


def check_external(cache_url: str, queue_url: str) -> None:
    _may_evict("the cache's Redis", cache_url)
    if _may_evict("the queue's Redis", queue_url):
        raise ConfigurationError(
            "the queue's Redis may evict jobs: set its maxmemory-policy to noeviction"
        )


def _may_evict(name: str, url: str) -> bool:
    limits = {"socket_timeout": SILENCE_SECONDS, "socket_connect_timeout": SILENCE_SECONDS}
    try:
        with redis.Redis.from_url(url, **limits) as connection:
            connection.ping()
            with contextlib.suppress(redis.ResponseError):  # an ACL may withhold INFO
                memory = connection.info("memory")
                return bool(memory.get("maxmemory") and memory["maxmemory_policy"] != "noeviction")
    except (redis.RedisError, TypeError, ValueError) as error:  # the last two: a URL's options
        raise ConfigurationError(f"cannot use {name}: {error}") from None
    return False
