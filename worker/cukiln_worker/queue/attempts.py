"""Counts how often a job was begun and never ended, which only a worker's death brings about."""

import contextlib
import math
from collections.abc import AsyncIterator

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.jobs import MAX_ATTEMPTS, attempts_name
from cukiln_core.replies import Failure
from cukiln_core.requests import Key

# Beyond the job's own time limit: long enough for a dead worker to be replaced.
_REMEMBER_SECONDS = 600
# A job that was given up does not renew its count, so that it is tried again one day.
_COUNT = """
if tonumber(redis.call('GET', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return 0 end
redis.call('INCR', KEYS[1])
return redis.call('EXPIRE', KEYS[1], ARGV[2])
"""


class Attempts:
    def __init__(self, queue: Redis, job_seconds: float) -> None:
        self._queue = queue
        self._count = queue.register_script(_COUNT)
        self._expiry = math.ceil(job_seconds) + _REMEMBER_SECONDS

    @contextlib.asynccontextmanager
    async def one_more(self, key: Key, stage: str) -> AsyncIterator[None]:
        """Raises Failure if the job has had all its attempts."""
        name, is_allowed = attempts_name(key), True
        try:
            with contextlib.suppress(RedisError):
                is_allowed = bool(await self._count([name], [MAX_ATTEMPTS, self._expiry]))
            if not is_allowed:
                raise Failure(
                    stage, f"given up after {MAX_ATTEMPTS} attempts: its worker died in each"
                )
            yield
        finally:
            if is_allowed:
                with contextlib.suppress(RedisError):
                    await self._queue.delete(name)
