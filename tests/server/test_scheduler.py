"""Single flight and jobs on a virtual clock, with a queue that can lose whatever a test wants."""

import asyncio
import contextlib
import time

import pytest
from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import queue_for
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_core.jobs import WORKERS_HASH, JobEvent, Lease
from cukiln_core.replies import Failure
from cukiln_core.requests import key_of
from cukiln_server.db.tables import Facets
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.scheduler.jobs import Jobs, Priority
from cukiln_server.scheduler.single_flight import Flights, Origin
from cukiln_server.scheduler.worker_registry import WorkerRegistry
from cukiln_store.memory_store import MemoryStore
from tests.support import virtual_time
from tests.support.entries import ASSEMBLY, bytecode_request, cubin_entry, source_entry
from tests.support.heartbeats import heartbeat_of
from tests.support.requests import ANY_TOOLCHAIN

pytestmark = pytest.mark.quick

LEASE = Lease(100)
REQUEST = bytecode_request()
KEY = key_of(REQUEST)


class Queue:
    def __init__(self):
        self.jobs, self.submissions, self.is_away = set(), [], False
        self.news = asyncio.Queue()

    async def submit(self, request, key, within, is_trial):
        if self.is_away:
            raise RedisError
        if key in self.jobs or (within is not None and len(self.jobs) >= within.slots):
            return False
        self.jobs.add(key)
        self.submissions.append(key)
        return True

    async def events(self):
        while True:
            yield await self.news.get()

    def report(self, key, run="first", **members):
        self.news.put_nowait(JobEvent(key, "assembler", "worker", run, 1.0, **members))


class NoLeases:
    async def is_held(self, key):
        return False


class Scheduler:
    def __init__(self, limit):
        self.queue, self.store, buffer = Queue(), MemoryStore(1 << 20), WriteBuffer(None)
        self.registry = WorkerRegistry(None, LEASE)
        self.registry.workers = [heartbeat_of("worker", 1, ANY_TOOLCHAIN)]
        self.jobs = Jobs(self.queue, self.store, self.registry, buffer, LEASE)
        self.flights = Flights(self.store, self.jobs, NoLeases(), buffer, limit)

    def join(self, request=REQUEST, is_prewarm=False):
        priority = Priority.PREWARM if is_prewarm else Priority.LAUNCH
        return self.flights.join(request, key_of(request), priority, Origin("", Facets()))


def scheduled(story):
    """Makes a test of a coroutine function that takes a Scheduler."""

    async def main():
        scheduler = Scheduler(limit=4)
        listening = asyncio.create_task(scheduler.jobs.keep_listening())
        await story(scheduler)
        scheduler.flights.cancel_all()
        listening.cancel()

    return lambda: virtual_time.run(main())


async def outcome_of(waiter):
    return waiter.outcome(await waiter.flight.task)


@scheduled
async def test_waiters_on_one_key_share_one_job(scheduler):
    waiters = [scheduler.join() for _ in range(3)]
    await asyncio.sleep(50)
    scheduler.queue.report(KEY, entry=cubin_entry(KEY))
    assert [await outcome_of(waiter) for waiter in waiters] == ["compiled", "joined", "joined"]
    assert scheduler.queue.submissions == [KEY]


@scheduled
async def test_a_job_that_another_server_began_is_joined(scheduler):
    scheduler.queue.jobs.add(KEY)
    waiter = scheduler.join()
    await asyncio.sleep(1)
    scheduler.queue.report(KEY, entry=cubin_entry(KEY))
    assert await outcome_of(waiter) == "joined"


@scheduled
async def test_two_sources_with_one_bytecode_share_the_second_stage(scheduler):
    versions = ANY_TOOLCHAIN.frontend, ANY_TOOLCHAIN.python, "13.5"
    sources = [
        SourceRequest(ASSEMBLY, *versions, [], None, [], [], [{"name": name}], [], None, None)
        for name in ("one", "other")
    ]
    waiters = [scheduler.join(source) for source in sources]
    await asyncio.sleep(1)
    for key in map(key_of, sources):
        scheduler.queue.report(key, entry=source_entry(key, KEY), compiler_seconds=9)
    await asyncio.sleep(1)
    assert waiters[0].flight.last_stage_seconds == 0
    scheduler.queue.report(KEY, entry=cubin_entry(KEY))
    for key, waiter in zip(map(key_of, sources), waiters, strict=True):
        assert (await waiter.flight.task).cached == source_entry(key, KEY) + cubin_entry(KEY)
    assert scheduler.queue.submissions.count(KEY) == 1


@scheduled
async def test_a_failure_reaches_every_waiter_and_is_not_kept(scheduler):
    waiters = [scheduler.join(), scheduler.join()]
    await asyncio.sleep(1)
    scheduler.queue.report(KEY, failure=Failure("assembler", "no"))
    assert [(await waiter.flight.task).log for waiter in waiters] == ["no", "no"]
    assert scheduler.join().is_first


@scheduled
async def test_an_entry_whose_event_was_lost_is_found_in_the_store(scheduler):
    waiter = scheduler.join()
    await asyncio.sleep(30)
    await scheduler.store.put(KEY, cubin_entry(KEY))
    assert (await outcome_of(waiter), virtual_time.now() < 33) == ("compiled", True)


@scheduled
async def test_a_lost_job_is_submitted_again_only_once_its_worker_is_silent(scheduler):
    waiter = scheduler.join()
    await asyncio.sleep(1)
    for _ in range(30):
        scheduler.queue.report(KEY)
        await asyncio.sleep(LEASE.heartbeat_seconds)
        scheduler.queue.jobs.clear()
    assert (waiter.flight.state, scheduler.queue.submissions) == ("running", [KEY])
    await asyncio.sleep(3 * LEASE.heartbeat_seconds)
    assert (waiter.flight.state, scheduler.queue.submissions) == ("queued", [KEY, KEY])
    scheduler.queue.report(KEY, "second", entry=cubin_entry(KEY))
    assert (await outcome_of(waiter), waiter.flight.has_lost_a_worker) == ("compiled", True)


@pytest.mark.parametrize("gone", ["worker", "queue"])
def test_a_job_fails_one_lease_after_it_could_last_be_served(gone):
    async def story(scheduler):
        waiter = scheduler.join()
        await asyncio.sleep(3 * LEASE.seconds)
        scheduler.queue.is_away = gone == "queue"
        if gone == "worker":
            scheduler.registry.workers = []
        assert (await waiter.flight.task).kind == "unavailable"
        assert virtual_time.now() == pytest.approx(4 * LEASE.seconds, abs=3)

    scheduled(story)()


@scheduled
async def test_a_draining_worker_is_waited_for_while_it_reports(scheduler):
    waiter = scheduler.join()
    await asyncio.sleep(1)
    scheduler.registry.workers = []
    for _ in range(30):
        scheduler.queue.report(KEY)
        await asyncio.sleep(LEASE.heartbeat_seconds)
    scheduler.queue.report(KEY, entry=cubin_entry(KEY))
    assert await outcome_of(waiter) == "compiled"


@scheduled
async def test_nobody_waits_for_ever(scheduler):
    assert (await scheduler.join().flight.task).log == "no result in 900 s"


@scheduled
async def test_prewarming_takes_only_idle_slots_until_a_launch_joins_it(scheduler):
    scheduler.queue.jobs.add("the job that fills the slot")
    scheduler.join(is_prewarm=True)
    await asyncio.sleep(50)
    assert scheduler.queue.submissions == []
    scheduler.join()
    await asyncio.sleep(1)
    assert scheduler.queue.submissions == [KEY]


@scheduled
async def test_prewarming_leaves_half_of_the_room_and_joining_needs_none(scheduler):
    room = []
    for number in range(4):
        scheduler.join(request := bytecode_request(b"%d" % number))
        room.append((scheduler.flights.has_room(KEY, True), scheduler.flights.has_room(KEY, False)))
    assert room == [(True, True), (False, True), (False, True), (False, False)]
    assert scheduler.flights.has_room(key_of(request), True)


def test_a_worker_is_listed_for_one_lease(redis_url):
    async def main():
        async with contextlib.aclosing(Redis.from_url(redis_url)) as redis:
            registry, slots = WorkerRegistry(redis, LEASE), []
            heartbeat = heartbeat_of("worker", 3, ANY_TOOLCHAIN).to_bytes()
            for age in (LEASE.seconds / 2, LEASE.seconds * 2):
                await redis.hset(WORKERS_HASH, "worker", b"%d %s" % (time.time() - age, heartbeat))
                await registry.refresh()
                slots.append(registry.slots(queue_for(REQUEST)))
            assert (slots, await redis.hlen(WORKERS_HASH)) == ([3, 0], 0)

    asyncio.run(main())
