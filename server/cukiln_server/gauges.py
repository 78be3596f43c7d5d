"""What Redis says of itself now. Every server reads the same values."""

from collections.abc import Iterable
from typing import NamedTuple

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.jobs import Announcement
from cukiln_core.limits import HEARTBEAT_SECONDS


class Memory(NamedTuple):
    used_bytes: int
    most_bytes: int  # 0 without a limit
    evictions: int  # since Redis started


class Gauges:
    """Uses connections of its own, so that watching takes none from a hit. None means no reply."""

    def __init__(self, cache_url: str, queue_url: str) -> None:
        self._cache_url = cache_url
        self._queue_url = queue_url

    async def memory(self) -> Memory | None:
        try:
            async with _connect(self._cache_url) as cache:
                said = await cache.info()
        except RedisError:
            return None
        return Memory(*(said.get(name, 0) for name in ("used_memory", "maxmemory", "evicted_keys")))

    async def jobs(self, workers: Iterable[Announcement]) -> dict[str, int] | None:
        """Those queued or running, by stage."""
        stages = {name: stage for worker in workers for name, stage in worker.queues.items()}
        jobs = dict.fromkeys(("frontend", "assembler", "nvrtc"), 0)
        try:
            async with _connect(self._queue_url) as queue:
                await queue.ping()
                for name, stage in stages.items():
                    jobs[stage] += await queue.xlen(f"{name}:stream")  # Docket's name for it
        except RedisError:
            return None
        return jobs


def _connect(url: str) -> Redis:
    wait = HEARTBEAT_SECONDS
    redis: Redis = Redis.from_url(url, socket_timeout=wait, socket_connect_timeout=wait)
    return redis
