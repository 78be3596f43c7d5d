"""Which workers are alive, from their heartbeats in the queue's Redis."""

import asyncio
import contextlib

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.registry import queues_of
from cukiln_core.jobs import UNREADABLE, WORKERS_HASH, Heartbeat, Lease, published_name
from cukiln_core.toolchains import Toolchain


class WorkerRegistry:
    def __init__(self, redis: Redis, lease: Lease) -> None:
        self._lease = lease
        self._redis = redis
        self.workers: list[Heartbeat] = []
        # Entries outlive the workers that built them, and a client needs the toolchain to ask.
        self.past_toolchains: list[Toolchain] = []

    @property
    def toolchains(self) -> list[Toolchain]:
        return list({repr(worker.toolchain): worker.toolchain for worker in self.workers}.values())

    def stages(self) -> dict[str, str]:
        """Of each queue that a live worker consumes."""
        return dict(item for each in self.workers for item in queues_of(each.toolchain).items())

    def slots(self, queue: str) -> int:
        return sum(each.slots for each in self.workers if queue in queues_of(each.toolchain))

    def identity(self, fingerprint: str) -> str | None:
        return next(filter(None, (each.identities.get(fingerprint) for each in self.workers)), None)

    async def published(self, topic: str) -> bytes | None:
        """What a worker has published of one of its compilers. May raise RedisError."""
        content = await self._redis.get(published_name(topic))
        return content if isinstance(content, bytes) else None

    async def refresh(self) -> None:
        workers = []
        with contextlib.suppress(RedisError):
            now, _ = await self._redis.time()
            for name, said in (await self._redis.hgetall(WORKERS_HASH)).items():
                assert isinstance(said, bytes)
                heard_at, _, heartbeat = said.partition(b" ")
                if now - int(heard_at) <= self._lease.seconds:
                    with contextlib.suppress(*UNREADABLE):
                        workers.append(Heartbeat.from_bytes(heartbeat))
                else:
                    await self._redis.hdel(WORKERS_HASH, name)
        self.workers = workers
        self.past_toolchains += [new for new in self.toolchains if new not in self.past_toolchains]

    async def keep_refreshing(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(self._lease.heartbeat_seconds)
