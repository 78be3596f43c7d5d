"""Single flight: all requests for one key share one task, which chains the two stages."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from cukiln_compilers.all_compilers import compiler_of
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.limits import REQUEST_SECONDS
from cukiln_core.replies import Failure, Outcome, State
from cukiln_core.requests import Key, Request, is_shared, key_of
from cukiln_server.db.tables import Facets
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.scheduler.jobs import Jobs, JobState, Priority
from cukiln_server.scheduler.leases import Leases
from cukiln_store.shared_cache import Stored, read_entry
from cukiln_store.store import Store


class FlightResult(NamedTuple):
    cached: bytes
    final: OutputEntry
    outcome: Outcome
    own: Entry  # that of the request's own stage


class Quota(NamedTuple):
    token: str
    max_jobs: int


class Origin(NamedTuple):
    """The request under which a flight's compile time is counted, that of a second stage too."""

    job: str
    facets: Facets


class Flight:
    """Goes on when its waiters leave, since the next request would only start it again."""

    task: asyncio.Task[FlightResult | Failure]

    def __init__(
        self, request: Request, priority: Priority, origin: Origin, quota: Quota | None
    ) -> None:
        self.request, self.origin, self.quota = request, origin, quota
        self.job_state = JobState(priority)
        self.second_stage: Flight | None = None

    def promote(self, priority: Priority) -> None:
        self.job_state.priority = max(self.job_state.priority, priority)
        if self.second_stage:
            self.second_stage.promote(priority)

    @property
    def state(self) -> State:
        return "running" if (self.second_stage or self).job_state.is_running else "queued"

    @property
    def worker(self) -> str:
        return (self.second_stage or self).job_state.worker

    @property
    def queued_seconds(self) -> float:
        return sum(stage.job_state.queued_seconds for stage in (self, self.second_stage) if stage)

    @property
    def has_lost_a_worker(self) -> bool:
        return any(len(stage.job_state.runs) > 1 for stage in (self, self.second_stage) if stage)

    @property
    def last_stage_seconds(self) -> float:
        stage = self.second_stage or self
        return 0 if compiler_of(stage.request).next_stage else stage.job_state.compiler_seconds


class Waiter(NamedTuple):
    flight: Flight
    is_first: bool

    def outcome(self, result: FlightResult) -> Outcome:
        return "joined" if result.outcome == "compiled" and not self.is_first else result.outcome


def can_be_leased(request: Request) -> bool:
    return is_shared(request) and not compiler_of(request).next_stage


class Flights:
    def __init__(
        self,
        store: Store,
        jobs: Jobs,
        leases: Leases,
        write_buffer: WriteBuffer,
        limit: int,
        keep: Callable[[Key, bytes], None] | None = None,
    ) -> None:
        """`keep` is given each new entry that may be used again."""
        self._store, self._keep = store, keep
        self._jobs, self._leases = jobs, leases
        self._write_buffer = write_buffer
        self._flights: dict[Key, Flight] = {}
        self._limit = limit

    def has_room(self, key: Key, is_prewarm: bool, quota: Quota | None = None) -> bool:
        """Says whether a request may be taken.

        Joining is always possible. Half of the room is left to trusted launches.
        """
        flights = self._flights.values()
        if key in self._flights:
            return True
        if quota and sum(flight.quota == quota for flight in flights) >= quota.max_jobs:
            return False
        in_hand = sum(flight.second_stage is None for flight in flights)
        return in_hand < self._limit / (2 if is_prewarm or quota else 1)

    def join(
        self,
        request: Request,
        key: Key,
        priority: Priority,
        origin: Origin,
        quota: Quota | None = None,
    ) -> Waiter:
        if flight := self._flights.get(key):
            flight.promote(priority)
            return Waiter(flight, is_first=False)
        self._flights[key] = flight = Flight(request, priority, origin, quota)
        flight.task = asyncio.create_task(self._run(flight, key))
        return Waiter(flight, is_first=True)

    def cancel_all(self) -> None:
        for flight in self._flights.values():
            flight.task.cancel()

    async def _run(self, flight: Flight, key: Key) -> FlightResult | Failure:
        try:
            result = await self._obtain(flight, key)
        except Failure as failure:
            return failure
        finally:
            del self._flights[key]
            if flight.job_state.started_here:
                self._write_buffer.count_built(*flight.origin, flight.job_state.job_seconds)
        if is_shared(flight.request):
            self._write_buffer.record_request(flight.request, result.own, result.final)
        return result

    async def _obtain(self, flight: Flight, key: Key) -> FlightResult:
        outcome: Outcome = "hit"
        if not (stored := await read_entry(self._store, key)):
            stored = await self._await_upload(flight, key) or await self._jobs.run(
                flight.request, key, flight.job_state
            )
            outcome = "compiled" if flight.job_state.started_here else "joined"
            if self._keep and is_shared(flight.request):
                self._keep(key, stored.encoded)
        if isinstance(stored.entry, OutputEntry):
            return FlightResult(stored.encoded, stored.entry, outcome, stored.entry)

        request = compiler_of(flight.request).next_request(flight.request, stored.entry)
        assert request
        waiter = self.join(request, key_of(request), flight.job_state.priority, flight.origin)
        flight.second_stage = waiter.flight
        if isinstance(second := await asyncio.shield(waiter.flight.task), Failure):
            raise second
        costliest = max(outcome, waiter.outcome(second), key=("hit", "joined", "compiled").index)
        return FlightResult(stored.encoded + second.cached, second.final, costliest, stored.entry)

    async def _await_upload(self, flight: Flight, key: Key) -> Stored | None:
        """Waits while some client holds a lease on the key, so that no worker builds it too."""
        while can_be_leased(flight.request) and await self._leases.is_held(key):
            flight.job_state.is_running = True
            if not await self._leases.wait_for_end(key, REQUEST_SECONDS):
                break
            if stored := await read_entry(self._store, key):
                return stored
        flight.job_state.is_running = False
        return None
