"""What Redis says of itself now. Every server reads the same values."""

from collections.abc import Iterable
from typing import NamedTuple

from redis.exceptions import RedisError

from cukiln_core.jobs import STAGES, Announcement
from cukiln_server.job_queue import count_jobs
from cukiln_server.redis_pool import connect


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
            async with connect(self._cache_url) as cache:
                said = await cache.info()
        except RedisError:
            return None
        return Memory(*(said.get(name, 0) for name in ("used_memory", "maxmemory", "evicted_keys")))

    async def jobs(self, workers: Iterable[Announcement]) -> dict[str, int] | None:
        """Those queued or running, by stage."""
        stages = {name: stage for worker in workers for name, stage in worker.queues.items()}
        jobs: dict[str, int] = dict.fromkeys(STAGES, 0)
        try:
            async with connect(self._queue_url) as queue:
                await queue.ping()
                for name, stage in stages.items():
                    jobs[stage] += await count_jobs(queue, name)
        except RedisError:
            return None
        return jobs
