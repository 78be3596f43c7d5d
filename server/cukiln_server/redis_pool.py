"""The server's connections to a Redis."""

from redis.asyncio import BlockingConnectionPool, Redis

from cukiln_core.limits import HEARTBEAT_SECONDS

_CONNECTIONS = 32


def connect(url: str) -> Redis:
    # Bounded waits, so that a stalled Redis is a miss well before a client gives up on us.
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=_CONNECTIONS,
        timeout=HEARTBEAT_SECONDS,
        socket_timeout=HEARTBEAT_SECONDS,
        socket_connect_timeout=HEARTBEAT_SECONDS,
    )
    return Redis.from_pool(pool)
