"""The queue on a real Redis, with Docket's own workers running jobs that never end."""

import asyncio
import contextlib
from datetime import timedelta

from docket import Docket, Worker
from redis.asyncio import Redis

from cukiln_compilers.all_compilers import queue_for
from cukiln_core.jobs import TASK_NAME
from cukiln_core.requests import key_of
from cukiln_server.scheduler.job_queue import JobQueue
from cukiln_server.scheduler.worker_registry import Capacity
from cukiln_worker.stopping import run_until
from tests.support.entries import bytecode_request

FIRST, SECOND, THIRD = (bytecode_request(b"%d" % number) for number in range(3))
ONE_SLOT = Capacity(1, {queue_for(FIRST)})


class Farm:
    def __init__(self, queue):
        self.queue, self.news = queue, asyncio.Queue()

    async def job(self, sent):
        self.news.put_nowait("began")
        try:
            await asyncio.Event().wait()
        finally:
            self.news.put_nowait("ended")

    async def submit(self, request, within=None):
        return await self.queue.submit(request, key_of(request), within)

    async def preempt(self, request):
        return await self.queue.preempt(request, key_of(request), ONE_SLOT)

    async def hear(self):
        return await asyncio.wait_for(self.news.get(), 20)


@contextlib.asynccontextmanager
async def farm_at(url):
    async with contextlib.AsyncExitStack() as exits:
        farm = Farm(JobQueue(url, await exits.enter_async_context(Redis.from_url(url)), exits))
        docket = Docket(queue_for(FIRST), url, execution_ttl=timedelta(0))
        (await exits.enter_async_context(docket)).register(farm.job, names=[TASK_NAME])
        worker = await exits.enter_async_context(Worker(docket, concurrency=1))
        working = asyncio.create_task(run_until(done := asyncio.Event(), worker.run_forever()))
        try:
            yield farm
        finally:
            done.set()
            await working


def test_a_cancellation_stays_in_its_own_database(redis_url):
    async def story():
        async with farm_at(redis_url) as one, farm_at(f"{redis_url}?db=1") as other:
            for farm in (one, other):
                assert await farm.submit(FIRST) and await farm.hear() == "began"
            assert await one.submit(SECOND) and await one.preempt(FIRST)
            assert [await one.hear(), await one.hear()] == ["ended", "began"]
            await asyncio.sleep(0.5)
            assert other.news.empty()
            assert await other.submit(SECOND) and await other.preempt(FIRST)
            assert await other.hear() == "ended"

    asyncio.run(story())


def test_prewarming_takes_a_slot_only_from_a_job_that_would_give_it_up(redis_url):
    async def story():
        prewarming = ONE_SLOT._replace(displaces=True)
        async with farm_at(redis_url) as farm:
            assert await farm.submit(FIRST) and await farm.hear() == "began"
            assert not await farm.submit(SECOND, prewarming)
            assert not await farm.preempt(FIRST)  # which only the server of such a job asks
            assert not await farm.submit(SECOND, ONE_SLOT)
            assert await farm.submit(SECOND, prewarming)
            assert not await farm.submit(THIRD, prewarming)
            assert await farm.preempt(FIRST)
            assert not await farm.submit(THIRD, prewarming)

    asyncio.run(story())


def test_a_running_job_that_a_launch_awaits_keeps_its_slot(redis_url):
    async def story():
        async with farm_at(redis_url) as farm:
            assert await farm.submit(FIRST, ONE_SLOT) and await farm.hear() == "began"
            assert not await farm.submit(FIRST)
            assert await farm.submit(SECOND) and not await farm.preempt(FIRST)

    asyncio.run(story())
