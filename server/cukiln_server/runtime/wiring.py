"""The parts of one server process, wired together for as long as it runs."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from functools import partial

from cukiln_core.deadline import CLOSING_SECONDS, end_within
from cukiln_core.limits import GIB, MIB
from cukiln_core.settings import ServiceSettings
from cukiln_server.api.components import Components
from cukiln_server.auth.token_cache import TokenCache
from cukiln_server.background import keep_running
from cukiln_server.db.database import Database
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.maintenance.purges import Purges
from cukiln_server.runtime.embedded_redis import replace_snapshots
from cukiln_server.runtime.redis_connections import connect
from cukiln_server.scheduler.job_queue import JobQueue
from cukiln_server.scheduler.jobs import Jobs
from cukiln_server.scheduler.leases import Leases
from cukiln_server.scheduler.single_flight import Flights
from cukiln_server.scheduler.speculation import Speculation
from cukiln_server.scheduler.toolchain_catalog import ToolchainCatalog
from cukiln_server.scheduler.worker_registry import WorkerRegistry
from cukiln_server.stats.health import HealthCheck
from cukiln_server.storage.entry_cache import EntryCache
from cukiln_server.storage.indexed_store import IndexedStore
from cukiln_store.failover import follow_failovers
from cukiln_store.known_purges import KnownPurges
from cukiln_store.shared_cache import open_shared_cache

_CANCEL_AGAIN_SECONDS = 0.5


@contextlib.asynccontextmanager
async def open_components(
    settings: ServiceSettings,
    cache_url: str,
    queue_url: str,
    database: Database,
    token_cache: TokenCache,
) -> AsyncIterator[Components]:
    async with contextlib.AsyncExitStack() as exits:
        cache_redis, queue, watched_cache, watched_queue = [
            await exits.enter_async_context(connect(url)) for url in (cache_url, queue_url) * 2
        ]
        known_purges, durable = KnownPurges(), None
        redis_tier = exits.enter_context(open_shared_cache(cache_redis, known_purges))
        if url := settings.durable_store:
            durable = IndexedStore(url, round(settings.store_gb * GIB), database)
            exits.callback(durable.close)
            await durable.check_settings()
        cache = EntryCache(settings.memory_mb * MIB, redis_tier, durable, database)
        registry, write_buffer = WorkerRegistry(queue, settings.lease), WriteBuffer(database)
        job_queue = JobQueue(queue_url, queue, exits)
        jobs = Jobs(job_queue, redis_tier, registry, write_buffer, settings.lease)
        leases = Leases(queue)
        flights = Flights(
            cache.shared, jobs, leases, write_buffer, settings.queue_limit, cache.keep
        )
        speculation = Speculation(flights, registry, write_buffer)
        embedded = partial(replace_snapshots, watched_cache, settings.data_dir)
        after_erasing = None if settings.redis_cache_url else embedded
        purges = Purges(database, write_buffer, cache, watched_cache, known_purges, after_erasing)
        health = HealthCheck(
            watched_cache, watched_queue, registry, database, write_buffer, durable
        )
        catalog = ToolchainCatalog(registry, database)
        await catalog.sync()
        exits.push_async_callback(catalog.sync)
        await purges.refresh(settle_seconds=0)
        await purges.repeat_lost()
        exits.push_async_callback(write_buffer.flush)
        running: list[asyncio.Task[None]] = []
        try:
            background: tuple[Callable[[], Awaitable[None]], ...] = (
                jobs.keep_listening,
                leases.keep_watching,
                registry.keep_refreshing,
                catalog.keep_syncing,
                write_buffer.keep_flushing,
                partial(write_buffer.keep_forgetting, settings.retention_days),
                token_cache.keep_refreshing,
                purges.keep_refreshing,
                *cache.background_work(),
                partial(follow_failovers, cache_url, cache_redis.connection_pool.disconnect),
                partial(follow_failovers, queue_url, job_queue.reconnect),
            )
            running += [asyncio.create_task(keep_running(work)) for work in background]
            yield Components(
                cache,
                registry,
                catalog,
                flights,
                leases,
                write_buffer,
                jobs,
                purges,
                health,
                database,
                speculation,
                settings._replace(redis_cache_url=cache_url, redis_queue_url=queue_url),
            )
        finally:
            end_within(CLOSING_SECONDS, status=1 if sys.exception() else 0)
            speculation.cancel_all()
            flights.cancel_all()
            await cache.drain()
            await cancel_until_done(running)


async def cancel_until_done(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancels the tasks again and again, until they have ended.

    On Python 3.11, redis-py can swallow a cancellation that meets the end of a send.
    """
    while tasks:
        for task in tasks:
            task.cancel()
        _, tasks = await asyncio.wait(tasks, timeout=_CANCEL_AGAIN_SECONDS)
