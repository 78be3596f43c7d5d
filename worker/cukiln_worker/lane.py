"""Takes the jobs of one queue, through whatever happens to its Redis."""

import asyncio
import logging
from datetime import timedelta

from docket import Docket, Worker

from cukiln_core.jobs import REDELIVERY_SECONDS, TASK_NAME
from cukiln_worker.job import JobRunner
from cukiln_worker.stopping import run_until

logger = logging.getLogger("cukiln.worker")

_RETRY_SECONDS = 1
# How long a halted lane may take to hand its jobs back. Docket would wait for Redis for ever.
_HAND_BACK_SECONDS = 3


class Lane:
    """Each stage has a queue of its own, so a frontend job never waits behind a long assembly.

    A shift is one Docket worker. A retired shift takes no job, and finishes those that it has.
    """

    def __init__(self, url: str, queue: str, runner: JobRunner, halting: asyncio.Event) -> None:
        self._url = url
        self._queue = queue
        self._runner = runner
        self._halting = halting
        self._retired = asyncio.Event()
        self._is_closed = False

    async def run(self) -> None:
        """Returns when the lane is closed, and its jobs have ended or were halted."""
        abandoned = asyncio.Event()

        async def abandon_after_halting() -> None:
            await self._halting.wait()
            await asyncio.sleep(_HAND_BACK_SECONDS)
            abandoned.set()

        deadline = asyncio.create_task(abandon_after_halting())
        async with asyncio.TaskGroup() as shifts:
            while not self._is_closed:
                self._retired = asyncio.Event()
                shifts.create_task(run_until(abandoned, self._work_a_shift(self._retired)))
                await self._retired.wait()
        deadline.cancel()

    def renew(self) -> None:
        """After an error from Redis, Docket takes nothing until its longest job has ended."""
        self._retired.set()

    def close(self) -> None:
        self._is_closed = True
        self._retired.set()

    async def _work_a_shift(self, retired: asyncio.Event) -> None:
        try:
            await self._take_jobs(retired)
        except Exception:
            logger.exception("a lane for %s jobs failed", self._runner.stage)
        await run_until(retired, asyncio.sleep(_RETRY_SECONDS))
        retired.set()

    async def _take_jobs(self, retired: asyncio.Event) -> None:
        async with Docket(self._queue, self._url, execution_ttl=timedelta(0)) as docket:
            docket.register(self._runner.run, names=[TASK_NAME])
            # Leaving this block is Docket's way to drain.
            async with Worker(
                docket,
                name=self._runner.worker,
                concurrency=self._runner.slots,
                redelivery_timeout=timedelta(seconds=REDELIVERY_SECONDS),
                reconnection_delay=timedelta(seconds=_RETRY_SECONDS),
                schedule_automatic_tasks=False,
            ) as worker:
                taking = asyncio.create_task(worker.run_forever())
                ended = asyncio.create_task(run_until(self._halting, taking))
                await run_until(retired, asyncio.wait([ended]))
            await ended
