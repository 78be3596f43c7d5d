"""Sees one job through: submits it, listens for its end, and submits it again if it was lost."""

import asyncio
import contextlib
import math
import random
from dataclasses import dataclass, field
from enum import IntEnum

from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import queue_for
from cukiln_core.jobs import JobEvent, Lease
from cukiln_core.limits import HEARTBEAT_SECONDS, REQUEST_SECONDS, SILENCE_SECONDS
from cukiln_core.replies import Failure
from cukiln_core.requests import Key, Request, key_of
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.scheduler.job_queue import JobQueue
from cukiln_server.scheduler.worker_registry import Capacity, WorkerRegistry
from cukiln_store.shared_cache import Stored, decoded, read_entry
from cukiln_store.store import Store

# Short at first: a job that has just failed stays known to Docket for a moment, and is silent.
_FIRST_POLL_SECONDS = 0.1
# How soon a prewarming job that is held back notices a free slot, or a launch that joined it.
_HELD_POLL_SECONDS = 0.25
# The same for a speculative one, and how soon it notices a launch that needs its slot.
_SPECULATIVE_POLL_SECONDS = 0.05


class Priority(IntEnum):
    SPECULATIVE = 0  # takes only an idle slot, and gives it up to any job that is queued
    UNTRUSTED = 1  # the same, though a client is waiting
    PREWARM = 2  # takes only a slot that is idle, or that one of those two would give up
    LAUNCH = 3


_MAX_POLL_SECONDS = {
    Priority.SPECULATIVE: _SPECULATIVE_POLL_SECONDS,
    Priority.UNTRUSTED: _HELD_POLL_SECONDS,
    Priority.PREWARM: _HELD_POLL_SECONDS,
    Priority.LAUNCH: HEARTBEAT_SECONDS,
}


@dataclass
class JobState:
    """What this server knows of one job."""

    priority: Priority
    is_trial: bool = False  # built whatever is stored, and not kept
    ended: asyncio.Future[JobEvent] = field(default_factory=asyncio.Future)
    # As its worker last reported, since a worker that is silent may be running nothing.
    compiler_seconds: float = 0
    job_seconds: float = 0
    runs: set[str] = field(default_factory=set)  # more than one if a worker was lost
    preempted_runs: set[str] = field(default_factory=set)
    started_here: bool = False
    began_at: float = 0
    queued_seconds: float = 0  # until a worker began it
    worker: str = ""
    last_servable: float = -math.inf
    last_heard: float = -math.inf
    is_running: bool = False  # whether its worker has reported within three heartbeats


class Jobs:
    def __init__(
        self,
        queue: JobQueue,
        store: Store,
        registry: WorkerRegistry,
        write_buffer: WriteBuffer,
        lease: Lease,
    ) -> None:
        self._lease = lease
        self._now = asyncio.get_running_loop().time
        self._queue = queue
        self._store = store
        self._registry = registry
        self._write_buffer = write_buffer
        self._job_states: dict[Key, JobState] = {}

    async def run(self, request: Request, key: Key, job_state: JobState) -> Stored:
        """Gives the entry that the key's job makes.

        A key may have one caller at a time. Raises Failure.
        """
        self._job_states[key] = job_state
        job_state.began_at = job_state.last_servable = self._now()
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                return await self._await_entry(request, key, job_state)
        except TimeoutError:
            raise Failure("unavailable", f"no result in {REQUEST_SECONDS:g} s") from None
        finally:
            del self._job_states[key]

    async def is_under_way(self, request: Request, key: Key) -> bool:
        """Says whether any server has a job for it that a live worker can run."""
        if not self._registry.slots(queue_for(request)):
            return False
        with contextlib.suppress(RedisError):
            return key in self._job_states or await self._queue.has(request, key)
        return False

    async def keep_listening(self) -> None:
        async for event in self._queue.events():
            job_state = self._job_states.get(event.key)
            is_wrong_guess = (
                event.failure and job_state and job_state.priority is Priority.SPECULATIVE
            )
            if event.has_ended and event.run and not is_wrong_guess:
                self._write_buffer.record_run(event)
            if (
                job_state
                and not job_state.ended.done()
                and event.run not in job_state.preempted_runs
            ):
                if not job_state.worker:
                    job_state.queued_seconds = max(
                        0, self._now() - event.seconds - job_state.began_at
                    )
                job_state.worker = event.worker
                job_state.runs.update(filter(None, [event.run]))
                job_state.compiler_seconds, job_state.job_seconds = (
                    event.compiler_seconds,
                    event.seconds,
                )
                # A draining worker has left the registry.
                job_state.last_servable = job_state.last_heard = self._now()
                job_state.is_running = True
                if event.has_ended:
                    job_state.ended.set_result(event)

    async def _await_entry(self, request: Request, key: Key, job_state: JobState) -> Stored:
        stored = await self._await_job(request, key, job_state)
        was_only_found = job_state.ended.done() and not job_state.ended.result().run
        # A worker knows nothing of purges, and a snapshot of Redis may have brought the entry back.
        if was_only_found and not await read_entry(self._store, key):
            job_state.ended, job_state.last_heard = asyncio.Future(), -math.inf
            return await self._await_job(request, key, job_state)
        return stored

    async def _await_job(self, request: Request, key: Key, job_state: JobState) -> Stored:
        poll = min(_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS[job_state.priority])
        while not job_state.ended.done():
            job_state.is_running = (
                self._now() - job_state.last_heard < 3 * self._lease.heartbeat_seconds
            )
            with contextlib.suppress(RedisError, TimeoutError):
                async with asyncio.timeout(SILENCE_SECONDS):  # Docket would wait for ever
                    await self._submit_or_preempt(request, key, job_state)
            if self._now() - job_state.last_servable > self._lease.seconds:
                raise Failure("unavailable", "the queue, or the last worker that fits, has gone")
            # Jobs that began together must not poll together, and hold up the hits.
            await asyncio.wait([job_state.ended], timeout=poll * random.uniform(0.5, 1))
            poll = min(poll * 2, _MAX_POLL_SECONDS[job_state.priority])
            # The event may have been lost. It follows the entry closely, so give it a moment.
            if not job_state.ended.done() and (stored := await read_entry(self._store, key)):
                await asyncio.wait([job_state.ended], timeout=_FIRST_POLL_SECONDS)
                return stored
        event = job_state.ended.result()
        if event.failure:
            raise event.failure
        return await decoded(event.entry, key_of(request) if job_state.is_trial else key)

    async def _submit_or_preempt(self, request: Request, key: Key, job_state: JobState) -> None:
        capacity = self._registry.capacity(queue_for(request))
        # To submit a running job could run it twice: it may be just ending.
        if capacity.slots and not job_state.is_running:
            # Never queued behind other jobs, so a launch waits only for running ones.
            within: Capacity | None = None
            if job_state.priority is not Priority.LAUNCH:
                within = capacity._replace(displaces=job_state.priority is Priority.PREWARM)
            job_state.started_here |= await self._queue.submit(
                request, key, within, job_state.is_trial
            )
            job_state.last_servable = self._now()
            return
        may_yield = job_state.started_here and job_state.priority <= Priority.UNTRUSTED
        if may_yield and await self._queue.preempt(request, key, capacity):
            job_state.preempted_runs |= job_state.runs
            job_state.runs, job_state.last_heard, job_state.compiler_seconds = set(), -math.inf, 0
