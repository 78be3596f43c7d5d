"""Takes the jobs of one queue, through whatever happens to its Redis."""

import asyncio
import logging
from datetime import timedelta

from docket import Docket, Worker

from cukiln_core.jobs import TASK_NAME
from cukiln_worker.queue.connections import with_room_for
from cukiln_worker.queue.job import JobRunner
from cukiln_worker.stopping import run_until

logger = logging.getLogger("cukiln.worker")

_RETRY_SECONDS = 1
# How long a halted consumer may take to hand its jobs back. Docket would wait for Redis for ever.
_HAND_BACK_SECONDS = 3
# We schedule no job for later, and an idle worker would look for one four times a second.
_SCHEDULE_SECONDS = 5


class QueueConsumer:
    """Takes the jobs of one queue.

    Each stage has a queue of its own, so a frontend job never waits behind a long assembly.

    It runs one Docket worker at a time. A retired one only finishes the jobs that it has.
    """

    def __init__(self, queue: str, runner: JobRunner, halting: asyncio.Event) -> None:
        self._queue = queue
        self._runner = runner
        self._halting = halting
        self._retired = asyncio.Event()
        self._is_closed = False

    async def run(self) -> None:
        """Returns when it is closed, and its jobs have ended or were halted."""
        abandoned = asyncio.Event()

        async def abandon_after_halting() -> None:
            await self._halting.wait()
            await asyncio.sleep(_HAND_BACK_SECONDS)
            abandoned.set()

        deadline = asyncio.create_task(abandon_after_halting())
        async with asyncio.TaskGroup() as docket_workers:
            while not self._is_closed:
                self._retired = asyncio.Event()
                docket_workers.create_task(
                    run_until(abandoned, self._run_docket_worker(self._retired))
                )
                await self._retired.wait()
        deadline.cancel()

    def renew(self) -> None:
        """Replaces the Docket worker.

        After an error from Redis, Docket takes nothing until its longest job has ended.
        """
        self._retired.set()

    def close(self) -> None:
        self._is_closed = True
        self._retired.set()

    async def _run_docket_worker(self, retired: asyncio.Event) -> None:
        try:
            await self._take_jobs(retired)
        except Exception:
            logger.exception("a consumer of %s jobs failed", self._runner.stage)
        await run_until(retired, asyncio.sleep(_RETRY_SECONDS))
        retired.set()

    async def _take_jobs(self, retired: asyncio.Event) -> None:
        settings = self._runner.settings
        url = with_room_for(str(settings.redis_queue_url), settings.slots)
        async with Docket(self._queue, url, execution_ttl=timedelta(0)) as docket:
            docket.register(self._runner.run, names=[TASK_NAME])
            # Leaving this block is Docket's way to drain.
            async with Worker(
                docket,
                name=self._runner.worker,
                concurrency=settings.slots,
                redelivery_timeout=timedelta(seconds=settings.lease.redelivery_seconds),
                reconnection_delay=timedelta(seconds=_RETRY_SECONDS),
                schedule_automatic_tasks=False,
                scheduling_resolution=timedelta(seconds=_SCHEDULE_SECONDS),
            ) as worker:
                taking = asyncio.create_task(worker.run_forever())
                ended = asyncio.create_task(run_until(self._halting, taking))
                await run_until(retired, asyncio.wait([ended]))
            await ended
