"""Opens a Redis URL, and keeps it and its password out of logs, errors and children."""

import logging
import os
from typing import Any
from urllib.parse import urlsplit

from redis import Redis as BlockingRedis
from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, RedisError

from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import HEARTBEAT_SECONDS, SILENCE_SECONDS
from cukiln_store.redis_checks import RedisRole, check_redis


def with_room_for(url: str, jobs: int) -> str:
    """Gives the URL with a pool that is large enough for these jobs.

    redis-py's pools end at 100 connections, and each running job may hold two.
    """
    if "max_connections=" in url:
        return url
    return f"{url}{'&' if '?' in url else '?'}max_connections={100 + 2 * jobs}"


def connect(url: str, role: str, jobs: int, seconds: float = SILENCE_SECONDS) -> Redis:
    try:
        redis: Redis = Redis.from_url(
            with_room_for(url, jobs), socket_timeout=seconds, socket_connect_timeout=seconds
        )
        redis.connection_pool.make_connection()  # no I/O, but it refuses an unknown option
    except (RedisError, TypeError, ValueError):
        # The cause may quote a piece of the password.
        raise ConfigurationError(
            f"the URL of the {role}'s Redis is malformed, or has an unknown option"
        ) from None
    passwords = [urlsplit(url).password, redis.connection_pool.connection_kwargs.get("password")]
    _hide_from_logs([url, *filter(None, passwords)])
    # The assembler inherits this environment when it is asked for its version.
    for name in [name for name, text in os.environ.items() if url in text]:
        del os.environ[name]
    return redis


def check_settings(url: str, role: RedisRole) -> None:
    """Raises ConfigurationError for a setting that can never work.

    A Redis that is away may come back, but a wrong password or certificate stays wrong.
    """
    limits = {"socket_timeout": HEARTBEAT_SECONDS, "socket_connect_timeout": HEARTBEAT_SECONDS}
    try:
        with BlockingRedis.from_url(url, **limits) as connection:
            check_redis(connection, role)
    except AuthenticationError:
        raise ConfigurationError(f"the {role}'s Redis refuses the URL's password") from None
    except RedisError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise ConfigurationError(f"cannot use the {role}'s Redis: {error}") from None


def _hide_from_logs(secrets: list[str]) -> None:
    """Hides these texts in every log record.

    The record factory, unlike a filter, sees every logger.
    """
    make_record = logging.getLogRecordFactory()

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        return text

    def make_clean_record(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*arguments, **named)
        record.msg, record.args = hide(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
        record.exc_info, record.exc_text = None, record.exc_text and hide(record.exc_text)
        return record

    logging.setLogRecordFactory(make_clean_record)
