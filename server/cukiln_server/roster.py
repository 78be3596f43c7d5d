"""Which workers are alive, from their announcements in the queue's Redis."""

import asyncio
import contextlib

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.jobs import (
    ANNOUNCE_SECONDS,
    LEASE_SECONDS,
    UNREADABLE,
    WORKERS_HASH,
    Announcement,
    toolkit_includes_name,
)
from cukiln_core.toolchains import Toolchain


class Roster:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self.workers: list[Announcement] = []
        # Entries outlive the workers that built them, and a client needs the toolchain to ask.
        self.past_toolchains: list[Toolchain] = []

    @property
    def toolchains(self) -> list[Toolchain]:
        return list({repr(worker.toolchain): worker.toolchain for worker in self.workers}.values())

    def serving(self, queue: str) -> Announcement | None:
        return next((worker for worker in self.workers if queue in worker.queues), None)

    def identity(self, stamp: str) -> str | None:
        return next(filter(None, (worker.identities.get(stamp) for worker in self.workers)), None)

    async def toolkit_includes(self, nvrtc: str) -> bytes | None:
        """What a worker has published of this NVRTC's headers, as JSON. May raise RedisError."""
        published = await self._redis.get(toolkit_includes_name(nvrtc))
        return published if isinstance(published, bytes) else None

    def slots(self, queue: str) -> int:
        return sum(worker.slots for worker in self.workers if queue in worker.queues)

    async def refresh(self) -> None:
        workers = []
        with contextlib.suppress(RedisError):
            now, _ = await self._redis.time()
            for name, announced in (await self._redis.hgetall(WORKERS_HASH)).items():
                assert isinstance(announced, bytes)
                heard_at, _, announcement = announced.partition(b" ")
                if now - int(heard_at) <= LEASE_SECONDS:
                    with contextlib.suppress(*UNREADABLE):
                        workers.append(Announcement.from_bytes(announcement))
                else:
                    await self._redis.hdel(WORKERS_HASH, name)
        self.workers = workers
        self.past_toolchains += [new for new in self.toolchains if new not in self.past_toolchains]

    async def keep_refreshing(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(ANNOUNCE_SECONDS)
