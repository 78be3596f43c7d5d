"""Checks at start that the Redis instances named in the settings can serve."""

import contextlib

import redis

from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import SILENCE_SECONDS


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
