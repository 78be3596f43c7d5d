"""One look at the whole farm, from which /v1/stats, /metrics and the dashboard all draw."""

import asyncio
from typing import NamedTuple

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.registry import COMPILERS
from cukiln_core.jobs import Heartbeat
from cukiln_core.replies import OUTCOMES, hit_rate
from cukiln_server import schemas
from cukiln_server.db.misses import misses_by_kind
from cukiln_server.db.rollups import Totals, totals
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.scheduler.job_queue import count_jobs
from cukiln_server.scheduler.worker_registry import WorkerRegistry


class Memory(NamedTuple):
    used_bytes: int
    max_bytes: int  # 0 without a limit
    evictions: int  # since Redis started


class Snapshot(NamedTuple):
    """A member is None if its Redis gave no reply."""

    totals: Totals
    stats: schemas.Stats
    misses: dict[str, int]
    jobs: dict[str, int] | None  # those queued or running, by stage
    memory: Memory | None


class Snapshots(NamedTuple):
    """Has connections of its own, so that watching takes none from a hit."""

    cache: Redis
    queue: Redis
    registry: WorkerRegistry
    write_buffer: WriteBuffer

    async def take(self) -> Snapshot:
        await self.registry.refresh()
        workers, read = self.registry.workers, self.write_buffer.read
        sums, misses, jobs, memory = await asyncio.gather(
            read(totals), read(misses_by_kind), self._jobs(), self._memory()
        )
        return Snapshot(sums, stats_of(sums, workers), misses, jobs, memory)

    async def _memory(self) -> Memory | None:
        try:
            said = await self.cache.info()
        except RedisError:
            return None
        return Memory(*(said.get(name, 0) for name in ("used_memory", "maxmemory", "evicted_keys")))

    async def _jobs(self) -> dict[str, int] | None:
        jobs = dict.fromkeys(COMPILERS, 0)
        try:
            await self.queue.ping()
            for name, stage in self.registry.stages().items():
                jobs[stage] += await count_jobs(self.queue, name)
        except RedisError:
            return None
        return jobs


def stats_of(sums: Totals, workers: list[Heartbeat]) -> schemas.Stats:
    outcomes = {outcome: sums.counts.get(("outcome", outcome), 0) for outcome in OUTCOMES}
    return schemas.Stats(
        outcomes=outcomes,
        hit_rate=hit_rate(outcomes),
        reasons=sums.named("reason"),
        failed_runs=sums.failed_runs,
        cubins=sums.cubins,
        workers=[schemas.WorkerView.model_validate_json(worker.to_bytes()) for worker in workers],
        **{f"{stage}_runs": sums.runs.get(stage, 0) for stage in COMPILERS},
    )
