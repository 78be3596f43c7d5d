"""Finds at start the Redis settings that can never work, for servers and workers alike."""

import contextlib
import os
from typing import Literal

from redis import Redis
from redis.exceptions import NoPermissionError, ResponseError

from cukiln_core.errors import ConfigurationError

RedisRole = Literal["cache", "queue"]

PROBED_NAME = "cukiln:probe"
_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# None of these changes anything. Docket's keys start with `cukiln-`, and it runs scripts.
_TRIED: dict[RedisRole, list[tuple[str, ...]]] = {
    "cache": [("DEL", PROBED_NAME)],
    "queue": [
        ("DEL", PROBED_NAME, "cukiln-probe"),
        ("PUBLISH", PROBED_NAME, ""),
        ("EVAL", "return", "0"),
    ],
}


def check_redis(connection: Redis, role: RedisRole) -> None:
    """Raises ConfigurationError, or RedisError for a fault that may pass."""
    name, options = f"the {role}'s Redis", connection.get_connection_kwargs()
    if "decode_responses" in options:
        raise ConfigurationError(f"the URL of {name} may not have the option decode_responses")
    for option in _FILE_OPTIONS:
        if options.get(option) and not os.access(options[option], os.R_OK):
            raise ConfigurationError(
                f"cannot read {options[option]}, which is {option} in the URL of {name}"
            )
    try:
        connection.ping()
    except ResponseError as error:
        if "DB index" in str(error):
            raise ConfigurationError(f"{name} has no database {options['db']}") from None
        raise
    for command in _TRIED[role]:
        with contextlib.suppress(ResponseError):  # a replica may be about to be promoted
            try:
                connection.execute_command(*command)
            except NoPermissionError as error:
                raise ConfigurationError(f"{name} refuses {command[0]}: {error}") from None
