"""How each part of the farm is doing now. It answers in seconds, whatever is frozen."""

import asyncio
import contextlib
import json
from typing import NamedTuple

import sqlalchemy as sa
from redis.asyncio import Redis
from redis.exceptions import RedisError, ResponseError
from sqlalchemy.exc import SQLAlchemyError

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_core.jobs import INSTALLS_HASH, UNREADABLE, Heartbeat, Install
from cukiln_core.limits import HEARTBEAT_SECONDS
from cukiln_core.requests import Key
from cukiln_server.db import tables
from cukiln_server.db.database import Database
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.scheduler.job_queue import count_jobs
from cukiln_server.scheduler.worker_registry import WorkerRegistry
from cukiln_server.storage.indexed_store import IndexedStore
from cukiln_store.store import StoreError


class Memory(NamedTuple):
    used_bytes: int
    max_bytes: int  # 0 without a limit
    evictions: int  # since Redis started


class Queue(NamedTuple):
    jobs: dict[str, int]  # those queued or running, by stage
    installs: list[str]  # the packages of each that is under way


class Health(NamedTuple):
    is_up: dict[str, bool]  # by part
    workers: list[Heartbeat]
    mismatched_workers: list[str]
    queue: Queue | None
    memory: Memory | None
    store: Memory | None


class HealthCheck:
    def __init__(
        self,
        cache: Redis,
        queue: Redis,
        registry: WorkerRegistry,
        database: Database,
        write_buffer: WriteBuffer,
        store: IndexedStore | None,
    ) -> None:
        """Give it connections of its own, so that watching takes none from a hit."""
        self._cache, self._queue, self._registry = cache, queue, registry
        self._database, self._write_buffer, self._store = database, write_buffer, store
        self._asking_sql: asyncio.Future[bool] | None = None

    async def take(self) -> Health:
        queue, memory, sql_is_up, store_is_up = await asyncio.gather(
            self._look_at_queue(), self._memory(), self._is_sql_up(), self._is_store_up()
        )
        is_up = {"cache_redis": bool(memory), "queue_redis": bool(queue), "sql": sql_is_up}
        store = Memory(self._store.used_bytes, self._store.max_bytes, 0) if self._store else None
        is_up |= {"store": store_is_up} if store else {}
        workers, mismatched = self._registry.workers, self._registry.mismatched
        return Health(is_up, workers, mismatched, queue, memory, store)

    async def does_redis_answer(self) -> bool:
        pings = self._cache.ping(), self._queue.ping()
        return all(said is True for said in await asyncio.gather(*pings, return_exceptions=True))

    async def _memory(self) -> Memory | None:
        said = {}
        try:
            await self._cache.ping()
            with contextlib.suppress(ResponseError):  # an ACL may withhold it
                said = await self._cache.info()
        except RedisError:
            return None
        return Memory(*(said.get(name, 0) for name in ("used_memory", "maxmemory", "evicted_keys")))

    async def _look_at_queue(self) -> Queue | None:
        jobs, installs = dict.fromkeys(COMPILERS, 0), []
        try:
            for sent in await self._queue.hvals(INSTALLS_HASH):
                with contextlib.suppress(AttributeError, *UNREADABLE):
                    packages = Install(*json.loads(sent)).packages.items()
                    installs.append(" ".join(f"{name}=={version}" for name, version in packages))
            await self._registry.refresh()
            for name, stage in self._registry.stages().items():
                jobs[stage] += await count_jobs(self._queue, name)
        except RedisError:
            return None
        return Queue(jobs, installs)

    async def _is_sql_up(self) -> bool:
        # One question at a time, or a frozen database would take every thread.
        if not self._asking_sql or self._asking_sql.done():
            self._asking_sql = asyncio.ensure_future(in_sql_thread(self._ask_sql))
        done, _ = await asyncio.wait([asking := self._asking_sql], timeout=HEARTBEAT_SECONDS)
        return bool(done and asking.result()) and not self._write_buffer.is_failing

    def _ask_sql(self) -> bool:
        try:
            self._database.run(lambda sql: sql.execute(sa.select(tables.retired).limit(1)).all())
        except SQLAlchemyError:
            return False
        return True

    async def _is_store_up(self) -> bool:
        if self._store:
            with contextlib.suppress(StoreError):
                await self._store.get_many([Key("0" * 64)])
        return bool(self._store and not self._store.is_failing)
