"""Tells the operator when a worker gets no jobs because its servers speak another protocol."""

import asyncio
import contextlib
import logging
import os

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.jobs import ANY_EVENTS, OUR_EVENTS, Lease, events_channel
from cukiln_core.protocol import PROTOCOL
from cukiln_store.failover import database_of

logger = logging.getLogger("cukiln.worker")


async def keep_watching_for_mismatch(queue: Redis, lease: Lease) -> None:
    """Warns once each time that a mismatch begins."""
    was_mismatched = False
    while True:
        with contextlib.suppress(RedisError):
            is_mismatched = await _has_only_other_servers(queue)
            if is_mismatched and not was_mismatched:
                logger.warning(
                    "this worker gets no jobs, since it speaks protocol %s and the servers on its "
                    "queue do not: give them the same release of cuKiln",
                    PROTOCOL,
                )
            was_mismatched = is_mismatched
        await asyncio.sleep(lease.seconds)


async def _has_only_other_servers(queue: Redis) -> bool:
    """Says whether the queue has servers, and all of them speak another protocol.

    Each server listens for events on a channel whose name shows its protocol.
    """
    channels = {os.fsdecode(name) for name in await queue.pubsub_channels(ANY_EVENTS)}
    if events_channel(database_of(queue)) in channels:
        return False
    return any(not name.startswith(OUR_EVENTS) for name in channels)
