"""Docket behind an adapter: hand in a job, hear how it goes, and count the jobs.

Docket keeps one job for each key, across all servers. Results come over one shared subscription:
Docket's own way of waiting takes a connection for each waiter.

Two questions, whether a job is known and how many there are, go straight to Docket's keys, which is
why its version is pinned. Its `get_execution` and `snapshot` would fetch and unpickle the requests,
of up to 8 MiB each, and a server asks several times a second.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from datetime import timedelta

from docket import Disposition, Docket
from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import queue_for
from cukiln_core.jobs import (
    TASK_NAME,
    UNREADABLE,
    JobEvent,
    awaited_name,
    events_channel,
    yielding_name,
)
from cukiln_core.limits import REQUEST_SECONDS
from cukiln_core.requests import TRIAL_FIELD, Key, Request
from cukiln_core.values import canonical_json
from cukiln_server.large_request import encoded
from cukiln_server.scheduler.worker_registry import Capacity
from cukiln_store.failover import database_of

logger = logging.getLogger("cukiln.server")

_RECONNECT_SECONDS = 0.5
# Docket's pool has a limit of its own, which a burst of different kernels would run into.
_SUBMISSIONS_AT_ONCE = 16
# A server says several times a second that a running job of its would give up its slot.
_YIELDING_SECONDS = 3


class JobQueue:
    def __init__(self, url: str, redis: Redis, exits: contextlib.AsyncExitStack) -> None:
        self._url = url
        self._redis = redis
        self._exits = contextlib.AsyncExitStack()
        exits.push_async_callback(lambda: self._exits.aclose())
        self._dockets: dict[str, Docket] = {}
        self._opening = asyncio.Lock()
        self._counting = asyncio.Lock()
        self._submitting = asyncio.Semaphore(_SUBMISSIONS_AT_ONCE)

    async def submit(
        self, request: Request, key: Key, within: Capacity | None = None, is_trial: bool = False
    ) -> bool:
        """Queues a job.

        Gives False if one for `key` is there, or if no slot is idle `within` that capacity. May
        raise RedisError.
        """
        docket = await self._docket(queue_for(request))
        # Docket's own first test, made here since waiters ask again and again and `add` is slow.
        if await self._is_known(docket, key):
            if within is None:
                await self._redis.set(awaited_name(key), b"", ex=round(REQUEST_SECONDS))
            return False
        sent = (
            canonical_json(request.to_json() | {TRIAL_FIELD: key}) if is_trial else encoded(request)
        )
        if within is None:
            return await self._add(docket, sent, key)
        async with self._counting:
            yielding = await self._count_yielding(within) if within.displaces else 0
            has_room = await self._count(within) - yielding < within.slots
            return has_room and await self._add(docket, sent, key)

    async def has(self, request: Request, key: Key) -> bool:
        """Says whether its job is queued or running. May raise RedisError."""
        return await self._is_known(await self._docket(queue_for(request)), key)

    async def preempt(self, request: Request, key: Key, capacity: Capacity) -> bool:
        """Cancels the job if another waits for a slot, unless a launch on any server awaits it."""
        queue = queue_for(request)
        async with self._counting:
            if await self._redis.exists(awaited_name(key)):
                return False
            if await self._count(capacity) <= capacity.slots:
                await self._offer_slot(queue, key)
                return False
            await (await self._docket(queue)).cancel(self._task_key(key))
        return True

    async def reconnect(self) -> None:
        await self._redis.connection_pool.disconnect()
        async with self._opening:
            old, self._exits = self._exits, contextlib.AsyncExitStack()
            self._dockets.clear()
        await old.aclose()

    async def _count(self, capacity: Capacity) -> int:
        return sum([await count_jobs(self._redis, queue) for queue in capacity.queues])

    async def _offer_slot(self, queue: str, key: Key) -> None:
        now, _ = await self._redis.time()
        async with self._redis.pipeline(transaction=False) as pipeline:
            pipeline.zremrangebyscore(name := yielding_name(queue), 0, now - _YIELDING_SECONDS)
            pipeline.zadd(name, {key: now})
            pipeline.expire(name, _YIELDING_SECONDS)
            await pipeline.execute()

    async def _count_yielding(self, capacity: Capacity) -> int:
        """Gives the running jobs, of any server, that would give up their slots to a queued one."""
        (now, _), count = await self._redis.time(), 0
        for queue in capacity.queues:
            offers = self._redis.zrangebyscore(yielding_name(queue), now - _YIELDING_SECONDS, "inf")
            for key in await offers:
                assert isinstance(key, bytes)
                count += await self._is_known(await self._docket(queue), Key(key.decode()))
        return count

    async def _is_known(self, docket: Docket, key: Key) -> bool:
        """Says whether it is queued or running."""
        name = docket.runs_key(self._task_key(key))
        is_queued, state = await self._redis.hmget(name, ["known", "state"])
        return bool(is_queued) or state == b"running"

    def _task_key(self, key: Key) -> str:
        """Gives a job's name in Docket, which holds the number of the database.

        Docket cancels a task by a message, which reaches every database of its Redis.
        """
        return f"{key}-{database}" if (database := database_of(self._redis)) else key

    async def _add(self, docket: Docket, sent: bytes, key: Key) -> bool:
        async with self._submitting:
            execution = await docket.add(TASK_NAME, key=self._task_key(key))(sent)
        return execution.disposition is Disposition.SCHEDULED

    async def events(self) -> AsyncIterator[JobEvent]:
        """Yields job events for ever, and misses those that are sent while Redis is away."""
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as subscription:
                    await subscription.subscribe(events_channel(database_of(self._redis)))
                    while True:
                        if message := await subscription.get_message(timeout=1):
                            with contextlib.suppress(*UNREADABLE):
                                yield JobEvent.from_bytes(message["data"])
            except RedisError as error:
                logger.warning("the queue cannot be reached: %s", error)
                await asyncio.sleep(_RECONNECT_SECONDS)

    async def _docket(self, name: str) -> Docket:
        async with self._opening:
            if name not in self._dockets:
                docket = Docket(name, self._url, execution_ttl=timedelta(0))
                docket.register(_runs_on_a_worker, names=[TASK_NAME])
                self._dockets[name] = await self._exits.enter_async_context(docket)
            return self._dockets[name]


async def count_jobs(redis: Redis, queue: str) -> int:
    """Counts the jobs that are queued or running.

    A job stays in Docket's stream until it has ended.
    """
    return int(await redis.xlen(f"{queue}:stream"))


async def _runs_on_a_worker(request: bytes) -> None:
    """Does nothing.

    Docket wants a function for each task name, even in a process that only submits.
    """
