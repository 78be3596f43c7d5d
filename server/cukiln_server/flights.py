"""Single flight: all requests for one key share one task, which chains the two stages."""

import asyncio
from typing import NamedTuple

from cukiln_core.entries import CubinEntry, SourceEntry
from cukiln_core.keys import Key, key_of
from cukiln_core.replies import Failure, Outcome, State
from cukiln_core.requests import Request, SourceRequest, is_shared
from cukiln_server.entry_store import EntryStore
from cukiln_server.jobs import Jobs, Watch
from cukiln_server.ledger import Ledger


class Landing(NamedTuple):
    answer: bytes
    cubin: CubinEntry
    outcome: Outcome
    seconds: float  # what the request's own stage took, whenever it ran


class Flight:
    """Goes on when its waiters leave, since the next request would only start it again."""

    task: asyncio.Task[Landing | Failure]

    def __init__(self, request: Request, is_prewarm: bool) -> None:
        self.request = request
        self.watch = Watch(is_prewarm)
        self.second_stage: Flight | None = None

    def hurry(self) -> None:
        """A launch now waits for this."""
        self.watch.is_prewarm = False
        if self.second_stage:
            self.second_stage.hurry()

    @property
    def state(self) -> State:
        return "running" if (self.second_stage or self).watch.is_being_reported else "queued"

    @property
    def has_lost_a_worker(self) -> bool:
        return any(len(stage.watch.runs) > 1 for stage in (self, self.second_stage) if stage)

    @property
    def assembler_seconds(self) -> float:
        stage = self.second_stage or self
        return 0 if isinstance(stage.request, SourceRequest) else stage.watch.compiler_seconds


class Seat(NamedTuple):
    flight: Flight
    is_first: bool

    def outcome(self, landing: Landing) -> Outcome:
        return "joined" if landing.outcome == "compiled" and not self.is_first else landing.outcome


class Flights:
    def __init__(self, store: EntryStore, jobs: Jobs, ledger: Ledger, limit: int) -> None:
        self._store = store
        self._jobs = jobs
        self._ledger = ledger
        self._flights: dict[Key, Flight] = {}
        self._limit = limit

    def has_room(self, key: Key, is_prewarm: bool) -> bool:
        """Joining is always possible. Prewarming leaves half of the room to launches."""
        in_hand = sum(flight.second_stage is None for flight in self._flights.values())
        return key in self._flights or in_hand < self._limit / (2 if is_prewarm else 1)

    def board(self, request: Request, key: Key, is_prewarm: bool) -> Seat:
        if flight := self._flights.get(key):
            if not is_prewarm:
                flight.hurry()
            return Seat(flight, is_first=False)
        self._flights[key] = flight = Flight(request, is_prewarm)
        flight.task = asyncio.create_task(self._fly(flight, key))
        return Seat(flight, is_first=True)

    def cancel_all(self) -> None:
        for flight in self._flights.values():
            flight.task.cancel()

    async def _fly(self, flight: Flight, key: Key) -> Landing | Failure:
        try:
            landing = await self._obtain(flight, key)
        except Failure as failure:
            return failure
        finally:
            del self._flights[key]
        if is_shared(flight.request):
            self._ledger.record_request(flight.request, landing.cubin, landing.seconds)
        return landing

    async def _obtain(self, flight: Flight, key: Key) -> Landing:
        outcome: Outcome = "hit"
        if not (stored := await self._store.entry(key)):
            stored = await self._jobs.run(flight.request, key, flight.watch)
            outcome = "compiled" if flight.watch.started_here else "joined"
        if isinstance(stored.entry, CubinEntry):
            return Landing(stored.encoded, stored.entry, outcome, stored.entry.seconds)

        assert isinstance(flight.request, SourceRequest) and isinstance(stored.entry, SourceEntry)
        request = flight.request.second_stage(stored.entry.bytecode)
        seat = self.board(request, key_of(request), flight.watch.is_prewarm)
        flight.second_stage = seat.flight
        if isinstance(second := await asyncio.shield(seat.flight.task), Failure):
            raise second
        costliest = max(outcome, seat.outcome(second), key=("hit", "joined", "compiled").index)
        return Landing(
            stored.encoded + second.answer, second.cubin, costliest, stored.entry.seconds
        )
