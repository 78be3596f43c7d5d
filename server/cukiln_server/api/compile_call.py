"""Answers one compile request: from the cache, by a worker's job, or by a client with a lease."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import fastapi
from fastapi import HTTPException, Response
from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import compiler_of, queue_for
from cukiln_core.errors import CacheError, ConfigurationError, Reason
from cukiln_core.limits import HEARTBEAT_SECONDS, REQUEST_SECONDS
from cukiln_core.replies import Failure, LeaseWanted, Outcome, frame
from cukiln_core.requests import Request
from cukiln_server.api.components import components_of, streamed
from cukiln_server.api.hits import count_result, owner_of
from cukiln_server.auth.token_cache import require_role, writer_of
from cukiln_server.db.latency import bound_of
from cukiln_server.db.misses import Miss
from cukiln_server.db.requests import facets_of
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.headers import BINARY, job_label_of
from cukiln_server.large_request import LargeRequest, key_for
from cukiln_server.scheduler.jobs import Priority
from cukiln_server.scheduler.leases import POLL_SECONDS
from cukiln_server.scheduler.single_flight import Flight, Origin, Quota, Waiter, can_be_leased
from cukiln_store.shared_cache import read_entry, read_result

_RETRY_SECONDS = 1
_TIMEOUT_STEP_SECONDS = 0.05  # how closely a waiter's own limit is kept
# After a lease has ended, a waiter on any server has this long to take it over.
_TAKEOVER_SECONDS = 0.5
_STORES_NOTHING = Reason.SHARED_CACHE, "the server cannot reach its cache, so it stores nothing"
_RAN_AGAIN = Reason.WORKER_FAILED, "it was lost in the middle of a job, which had to run again"
_REFUSALS = (HTTPException, CacheError, ConfigurationError)


@dataclass(frozen=True)
class CallOptions:
    timeout: float | None = None  # counts the last stage's time only
    is_prewarm: bool = False
    program: str | None = None
    position: int = 0
    mode_set_by: str = ""
    lease: LeaseWanted | None = None


class _Leased(NamedTuple):
    """Another client is building the entry."""


# What comes next for a request that has missed. Bytes are the end of its reply.
_Step = bytes | Waiter | _Leased


class CompileCall:
    def __init__(self, http: fastapi.Request, request: Request, options: CallOptions) -> None:
        self._http, self._request, self._options = http, request, options
        self._components, self._key = components_of(http), key_for(request)
        self._asked_at, self._job = time.time(), job_label_of(http.scope)

    async def answer(self) -> Response:
        if cached := await read_result(self._components.cache, self._key):
            return Response(self._finish(cached, "hit"), media_type=BINARY)
        step = await self._next_step()
        if isinstance(step, bytes):
            return Response(step, media_type=BINARY)
        return streamed(self._wait(step))

    async def _next_step(self) -> _Step:
        """Raises one of _REFUSALS if nobody is building the entry, and nobody can."""
        if can_be_leased(self._request):
            if self._is_due_a_lease() and (step := await self._try_to_lease()) is not None:
                return step
            if await self._components.leases.is_held(self._key):
                return _Leased()
            # The holder may have uploaded since the cache was read.
            if cached := await read_result(self._components.cache.redis, self._key):
                return self._finish(cached, "joined")
        return await self._join_flight()

    def _is_due_a_lease(self) -> bool:
        wanted, components = self._options.lease, self._components
        if not (wanted and writer_of(self._http)) or self._options.is_prewarm:
            return False
        if not components.cache.takes_uploads:
            return False
        if wanted == "always":
            return True
        try:
            toolchains = components.registry.toolchains
            compiler_of(self._request).require_workers(self._request, toolchains)
        except CacheError as error:
            return error.reason == Reason.NO_WORKER
        return False

    async def _try_to_lease(self) -> _Step | None:
        """Tries to give the caller the lease.

        Gives None if the request is for a worker after all.
        """
        cache, leases, key = self._components.cache, self._components.leases, self._key
        with contextlib.suppress(RedisError):
            if not (lease := await leases.take(key)):
                return _Leased()
            # Both come after the lease, so that nothing can begin or end unseen.
            has_job = await self._components.jobs.is_under_way(self._request, key)
            cached = await read_result(cache.redis, key)
            if cache.takes_uploads and not (has_job or cached):
                return frame({"lease": lease})
            await leases.release(key, lease)
            if cached:
                return self._finish(cached, "joined")
        return None

    async def _join_flight(self) -> Waiter:
        components, request, options = self._components, self._request, self._options
        registry, token = components.registry, self._http.user
        built = await self._first_stage_to_build()
        if not registry.slots(queue_for(built)):
            await registry.refresh()
        compiler_of(built).require_workers(built, registry.toolchains)
        # Second, so that a client never has to guess whether a refusal stands for no worker.
        require_role(self._http, "compile")
        quota = Quota(token.sha256, token.max_jobs) if token.max_jobs else None
        if not components.flights.has_room(self._key, options.is_prewarm, quota):
            raise HTTPException(429, "the queue is full", {"Retry-After": str(_RETRY_SECONDS)})
        urgency = Priority.PREWARM if options.is_prewarm else Priority.LAUNCH
        urgency = Priority.UNTRUSTED if quota else urgency
        origin = Origin(self._job, facets_of(request))
        waiter = components.flights.join(request, self._key, urgency, origin, quota)
        if waiter.is_first or not options.is_prewarm:  # whether or not this client stays
            waiter.flight.task.add_done_callback(
                partial(_record_failure, components.write_buffer, waiter.flight, self._job)
            )
        if options.program and waiter.is_first and not (quota or isinstance(request, LargeRequest)):
            owner = owner_of(self._http, options.program)
            components.speculation.follow(owner, request, options.position)
        return waiter

    async def _first_stage_to_build(self) -> Request:
        """Gives the first request that a worker could run.

        Raises CacheError if there is none. A stage that only clients run must be stored, and
        workers may then run the next.
        """
        if (compiler := compiler_of(self._request)).has_workers:
            return self._request
        first = await read_entry(self._components.cache.shared, self._key)
        if not (first and (following := compiler.next_request(self._request, first.entry))):
            raise compiler.client_only_error()
        return following

    async def _wait(self, step: _Step) -> AsyncIterator[bytes]:
        # A holder's time is not the compiler's, since it may be frozen. So the waiter's own limit
        # ends the wait as "unavailable", and its own compiler then decides.
        seconds = min(self._options.timeout or REQUEST_SECONDS, REQUEST_SECONDS)
        deadline = time.monotonic() + seconds
        while isinstance(step, _Leased):
            yield frame({"state": "running"})
            if (left := deadline - time.monotonic()) <= 0:
                step = _unavailable(f"the client that builds it gave no result in {seconds:g} s")
            elif await self._components.leases.wait_for_end(
                self._key, min(left, HEARTBEAT_SECONDS - _TAKEOVER_SECONDS)
            ):
                step = await self._after_a_lease()
        if isinstance(step, bytes):
            yield step
            return
        async for line in self._wait_for_flight(step):
            yield line

    async def _after_a_lease(self) -> _Step:
        gives_up_at = time.monotonic() + _TAKEOVER_SECONDS
        while not await self._http.is_disconnected():
            if cached := await read_result(self._components.cache, self._key):
                return self._finish(cached, "joined")
            try:
                return await self._next_step()
            except _REFUSALS as refusal:
                if time.monotonic() > gives_up_at:
                    return _unavailable(getattr(refusal, "detail", str(refusal)))
            await asyncio.sleep(POLL_SECONDS)
        return b""

    async def _wait_for_flight(self, waiter: Waiter) -> AsyncIterator[bytes]:
        """Yields heartbeats, and then the flight's result.

        Passing the timeout ends this wait, and not the job.
        """
        flight, last_spoke, timeout = waiter.flight, time.monotonic(), self._options.timeout
        step = _TIMEOUT_STEP_SECONDS if timeout else HEARTBEAT_SECONDS
        while not (await asyncio.wait([flight.task], timeout=step))[0]:
            if timeout and flight.last_stage_seconds > timeout:
                yield frame({"failure": Failure("timeout", f"over {timeout} s").to_json()})
                return
            if time.monotonic() - last_spoke >= HEARTBEAT_SECONDS - step:
                last_spoke = time.monotonic()
                yield frame({"state": flight.state})
        result = flight.task.result()
        if isinstance(result, Failure):
            yield frame({"failure": result.to_json()})
        else:
            yield self._finish(result.cached, waiter.outcome(result), flight)

    def _finish(self, cached: bytes, outcome: Outcome, flight: Flight | None = None) -> bytes:
        components, key, job = self._components, self._key, self._job
        is_left_to_client = outcome == "hit" and compiler_of(self._request).is_checked_by_client
        if not (self._options.is_prewarm or is_left_to_client):
            count_result(components, self._http.scope, key, self._miss(outcome))
            if flight and outcome == "compiled":
                bucket = f":{bound_of(flight.queued_seconds)}"
                components.write_buffer.count_for("queue", bucket, job, key)
        last_line: dict[str, object] = {"outcome": outcome, "size": len(cached)}
        if outcome != "hit" and not components.cache.can_store:
            last_line["warning"] = _STORES_NOTHING
        elif flight and flight.has_lost_a_worker:
            last_line["warning"] = _RAN_AGAIN
        return frame(last_line, cached)

    def _miss(self, outcome: Outcome) -> Miss | None:
        if outcome == "hit":
            return None
        miss = Miss(
            outcome, facets_of(self._request), self._job, self._key, asked_at=self._asked_at
        )
        prefix, mode_set_by = self._http.user.job_prefix, self._options.mode_set_by
        return miss._replace(job_prefix=prefix, mode_set_by=mode_set_by)


def _unavailable(why: str) -> bytes:
    return frame({"failure": Failure("unavailable", why).to_json()})


def _record_failure(write_buffer: WriteBuffer, flight: Flight, job: str, _: object) -> None:
    task, request = flight.task, flight.request
    if not (task.cancelled() or task.exception()) and isinstance(failure := task.result(), Failure):
        worker = flight.worker or "no worker"
        write_buffer.record_failure(job, facets_of(request), failure, key_for(request), worker)
