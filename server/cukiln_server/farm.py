"""The parts of one server process, wired together for as long as it runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from cukiln_server.access import Keyring
from cukiln_server.database import Database
from cukiln_server.entry_store import EntryStore
from cukiln_server.flights import Flights
from cukiln_server.job_queue import JobQueue
from cukiln_server.jobs import Jobs
from cukiln_server.ledger import Ledger
from cukiln_server.purges import Purges
from cukiln_server.redis_pool import connect
from cukiln_server.roster import Roster
from cukiln_server.settings import ServiceSettings
from cukiln_server.upkeep_record import UpkeepRecord
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.redis_store import RedisStore

_CANCEL_AGAIN_SECONDS = 0.5


@dataclass(frozen=True)
class Farm:
    store: EntryStore
    roster: Roster
    flights: Flights
    ledger: Ledger
    jobs: Jobs
    purges: Purges


@contextlib.asynccontextmanager
async def open_farm(
    settings: ServiceSettings, cache_url: str, queue_url: str, database: Database, keyring: Keyring
) -> AsyncIterator[Farm]:
    async with contextlib.AsyncExitStack() as exits:
        cache = await exits.enter_async_context(connect(cache_url))
        queue = await exits.enter_async_context(connect(queue_url))
        breaker = exits.enter_context(contextlib.closing(CircuitBreaker(RedisStore(cache))))
        store = EntryStore(breaker, settings.memory_bytes)
        roster, ledger = Roster(queue), Ledger(database)
        jobs = Jobs(JobQueue(queue_url, queue, exits), store, roster, ledger)
        flights = Flights(store, jobs, ledger, settings.queue_limit)
        purges = Purges(UpkeepRecord(database.engine), store)
        await purges.refresh(settle_seconds=0)
        exits.push_async_callback(ledger.flush)
        async with asyncio.TaskGroup() as tasks:
            chores = (
                jobs.keep_listening(),
                roster.keep_refreshing(),
                ledger.keep_flushing(),
                ledger.keep_forgetting(settings.retention_days),
                keyring.keep_refreshing(),
                purges.keep_refreshing(),
            )
            running = [tasks.create_task(chore) for chore in chores]
            yield Farm(store, roster, flights, ledger, jobs, purges)
            flights.cancel_all()
            await cancel_until_done(running)


async def cancel_until_done(tasks: Collection[asyncio.Task[None]]) -> None:
    """On Python 3.11, redis-py can swallow a cancellation that meets the end of a send."""
    while tasks:
        for task in tasks:
            task.cancel()
        _, tasks = await asyncio.wait(tasks, timeout=_CANCEL_AGAIN_SECONDS)
