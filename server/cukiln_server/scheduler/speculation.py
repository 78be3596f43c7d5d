"""Compiling ahead: what changed in a program's missed request is made in its others too."""

import asyncio
import contextlib
import logging
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from cukiln_compilers.all_compilers import compiler_of, queue_for
from cukiln_compilers.compiler import Change
from cukiln_core.errors import Error
from cukiln_core.requests import Key, Request, key_of
from cukiln_server.db.miss_reasons import distance
from cukiln_server.db.requests import facets_of, find_requests, keys_of_kernel
from cukiln_server.db.working_sets import Owner, find_working_sets
from cukiln_server.db.write_buffer import WriteBuffer
from cukiln_server.scheduler.jobs import Priority
from cukiln_server.scheduler.single_flight import Flights, Origin
from cukiln_server.scheduler.worker_registry import WorkerRegistry

logger = logging.getLogger("cukiln.server")

_MAX_PROGRAMS = 16
_MAX_GUESSES = 1000
_MAX_COMPARED = 50
_KEYS_AT_ONCE = 16
# A recorded request's values may have any shape.
_UNCOMPARABLE = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class _Plan(NamedTuple):
    change: Change
    rest: list[Key]  # of the earlier run's other requests, the soonest needed first


class Speculation:
    def __init__(
        self, flights: Flights, registry: WorkerRegistry, write_buffer: WriteBuffer
    ) -> None:
        self._flights = flights
        self._registry = registry
        self._write_buffer = write_buffer
        self._tasks: dict[Owner, asyncio.Task[None]] = {}

    def follow(self, owner: Owner, missed: Request, position: int) -> None:
        """Starts compiling ahead for a program that has missed.

        A later miss of the same program knows better, and takes over.
        """
        self._tasks = {each: task for each, task in self._tasks.items() if not task.done()}
        if earlier := self._tasks.pop(owner, None):
            earlier.cancel()
        if len(self._tasks) < _MAX_PROGRAMS:
            self._tasks[owner] = asyncio.create_task(self._run(owner, missed, position))

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _run(self, owner: Owner, missed: Request, position: int) -> None:
        try:
            if plan := await self._write_buffer.read(_plan, owner, missed, position):
                await self._compile(plan, owner.job)
        except (SQLAlchemyError, *_UNCOMPARABLE) as error:
            logger.info("nothing more is compiled ahead: %r", error)

    async def _compile(self, plan: _Plan, job_label: str) -> None:
        """Compiles the guesses in order, with no more flights at once than there are slots."""
        running: set[asyncio.Task[object]] = set()
        for at in range(0, len(plan.rest), _KEYS_AT_ONCE):
            keys = plan.rest[at : at + _KEYS_AT_ONCE]
            for key, request in await self._write_buffer.read(_guesses, plan.change, keys):
                if not (slots := self._registry.slots(queue_for(request))):
                    continue
                while len(running) >= slots:
                    _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                if not self._flights.has_room(key, is_prewarm=True):
                    return
                with contextlib.suppress(Error):
                    compiler_of(request).require_workers(request, self._registry.toolchains)
                    origin = Origin(job_label, facets_of(request))
                    waiter = self._flights.join(request, key, Priority.SPECULATIVE, origin)
                    running.add(waiter.flight.task)


def _plan(connection: sa.Connection, owner: Owner, missed: Request, position: int) -> _Plan | None:
    """Finds the request of an earlier run that the missed one has taken the place of."""
    namesakes, missed_key = keys_of_kernel(connection, missed), key_of(missed)
    runs = [each.entry_keys for each in find_working_sets(connection, owner)]
    if not (runs := [keys for keys in runs if namesakes.intersection(keys)]):
        return None
    runs.sort(key=lambda keys: len(keys) <= position)  # a short one may be this very run's
    # A run that had this very request shows only that its entry is gone.
    keys = next((keys for keys in runs if missed_key in keys), runs[0])
    candidates = [key for key in keys[position:] + keys[:position] if key in namesakes]
    if not (earlier := find_requests(connection, candidates[:_MAX_COMPARED])):
        return None
    old = missed if missed_key in keys else min(earlier, key=lambda each: distance(each, missed))
    at = keys.index(key_of(old))
    is_in_place = at == position
    rest = keys[at + 1 :] if is_in_place else keys[at + 1 :] + keys[:at]
    return _Plan(Change(old, missed, is_in_place), rest[:_MAX_GUESSES])


def _guesses(
    connection: sa.Connection, change: Change, keys: list[Key]
) -> list[tuple[Key, Request]]:
    guesses = []
    for request in find_requests(connection, keys):
        with contextlib.suppress(Error, *_UNCOMPARABLE):
            guess = compiler_of(request).with_change(request, change)
            guesses.append((key_of(guess), guess))
    return guesses
