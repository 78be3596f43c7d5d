"""Collects what happens in memory and writes it in batches, so that no request waits for SQL."""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from cukiln_compilers.differences import Difference
from cukiln_core.entries import Entry, OutputEntry
from cukiln_core.jobs import JobEvent
from cukiln_core.limits import MIB
from cukiln_core.replies import Failure, Outcome
from cukiln_core.requests import Request
from cukiln_core.toolchains import Toolchain
from cukiln_server.background import Outage
from cukiln_server.db.database import Batch, Database, Found, new_counter
from cukiln_server.db.latency import bound_of
from cukiln_server.db.misses import Miss
from cukiln_server.db.requests import request_row
from cukiln_server.db.rollups import MICROSECONDS, CountKind
from cukiln_server.db.runs import failure_row, run_row
from cukiln_server.db.tables import Facets, Row
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.usage import Kind, Subject, forget_details
from cukiln_server.db.working_sets import Reported

logger = logging.getLogger("cukiln.server")

_FLUSH_SECONDS = 0.5
# While SQL is failing, only this many of the newest records of each sort are held.
_MAX_HELD = 1000
_MAX_USES_HELD = 100_000
_MAX_HELD_BYTES = 64 * MIB
_MAX_WORKING_SETS = 100
_FORGET_SECONDS = 3600
_DAY_SECONDS = 86_400
_Counted = TypeVar("_Counted")


class WriteBuffer:
    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._database = database
        self._batch = Batch()
        self._flushing = asyncio.Lock()
        self.is_failing = False
        self._forgetting = Outage("old records cannot be deleted", SQLAlchemyError)

    def count(self, kind: CountKind, name: str, times: int = 1) -> None:
        self._batch.counts[self._minute, kind, name] += times

    def distrust(self, job_label: str) -> None:
        """Keeps the label's uses out of the most used requests."""
        self._batch.untrusted_labels.add(job_label)

    def count_use(self, job_label: str, key: str, times: int = 1) -> None:
        _add(self._batch.uses, (job_label, key), times)

    def count_served(self, outcome: Outcome, job_label: str, key: str, times: int = 1) -> None:
        """Counts a request for the breakdowns and for the time saved.

        `key` is empty where it is not known.
        """
        _add(self._batch.served, (self._minute, outcome, job_label, key), times)

    def count_built(self, job_label: str, facets: Facets, seconds: float) -> None:
        microseconds = round(seconds * MICROSECONDS)
        _add(self._batch.served, (self._minute, "built", job_label, facets), microseconds)

    def count_for(
        self, kind: Kind, name: str, job_label: str, subject: Subject = "", times: int = 1
    ) -> None:
        _add(self._batch.counted, (self._minute, kind, name, job_label, subject), times)

    def count_result(
        self,
        outcome: Outcome,
        job_label: str,
        key: str,
        seconds: float,
        is_a_use: bool = True,
        miss: Miss | None = None,
    ) -> None:
        """Reads the clock once, so that every view has the request in the same minute."""
        batch, minute = self._batch, int(now := self._clock()) // 60
        batch.counts[minute, "outcome", outcome] += 1
        batch.counts[minute, "latency", bucket := _latency_name(outcome, bound_of(seconds))] += 1
        batch.counts[minute, "waited", outcome] += round(seconds * MICROSECONDS)
        _add(batch.counted, (minute, "latency", bucket, job_label, key), 1)
        _add(batch.served, (minute, outcome, job_label, key), 1)
        if is_a_use:
            self.count_use(job_label, key)
        if miss:
            batch.misses.append(miss._replace(counted_at=now))

    def record_fallbacks(self, job_label: str, facets: Facets, reason: str, times: int) -> None:
        now, stated = self._clock(), Difference("fallback", reason)
        _add(self._batch.served, (int(now) // 60, "fallback", job_label, facets), times)
        miss = Miss("fallback", facets, job_label, stated=stated, times=times, counted_at=now)
        self._batch.misses.append(miss)

    def record_failure(
        self,
        job_label: str,
        facets: Facets,
        failure: Failure,
        key: str = "",
        worker: str = "",
        reason: str = "",
    ) -> None:
        """Records a compile that gave no result.

        With no `worker`, it happened in the program. The reason must not quote the log.
        """
        if len(self._batch.failures) < _MAX_HELD:
            now, place = self._clock(), worker or "the client"
            self._batch.failures.append(failure_row(facets, job_label, key, failure, worker, now))
            stated = Difference("failed", reason or f"it gave no result on {place}")
            self._batch.misses.append(
                Miss("failed", facets, job_label, key, stated, counted_at=now)
            )

    def record_run(self, event: JobEvent) -> None:
        self._batch.runs.append(run_row(event, self._clock()))

    def record_request(self, request: Request, own: Entry, final: OutputEntry) -> None:
        self._batch.requests.append(request_row(request, own, final, self._clock()))

    def record_releases(self, offered: list[Toolchain]) -> None:
        """Records each assembler's release, by which a miss's reason names it."""
        self._batch.releases |= {each.assembler: each.assembler_release for each in offered}

    def record_working_set(self, reported: Reported) -> None:
        """Records what a program has used.

        It is only a hint, so it is dropped when the buffer is full or SQL fails.
        """
        if len(self._batch.working_sets) < _MAX_WORKING_SETS:
            self._batch.working_sets.add(reported)

    async def read(self, query: Callable[..., Found], *arguments: object) -> Found:
        """Runs the query on a thread, after all that is buffered has been written."""
        await self.flush()
        return await in_sql_thread(self._database.run, query, *arguments)

    async def keep_forgetting(self, retention_days: int) -> None:
        while True:
            with self._forgetting:
                if retention_days:
                    moment = self._clock() - retention_days * _DAY_SECONDS
                    await in_sql_thread(self._database.forget_before, moment)
                await in_sql_thread(self._database.run, forget_details)
            await asyncio.sleep(_FORGET_SECONDS)

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await asyncio.shield(self.flush())

    async def flush(self) -> None:
        async with self._flushing:
            batch, self._batch = self._batch, Batch()
            if batch == Batch():
                return
            try:
                await in_sql_thread(self._database.write, batch)
                self.is_failing = False
            except SQLAlchemyError as error:
                if not self.is_failing:
                    logger.warning("SQL is failing: %s", getattr(error, "orig", error))
                self.is_failing = True
                self._batch = Batch(
                    _newest_that_fit(batch.requests + self._batch.requests),
                    (batch.runs + self._batch.runs)[-_MAX_HELD:],
                    _commonest(batch.counts, self._batch.counts),
                    _commonest(batch.uses, self._batch.uses),
                    (batch.misses + self._batch.misses)[-_MAX_HELD:],
                    batch.releases | self._batch.releases,
                    _commonest(batch.served, self._batch.served),
                    untrusted_labels=batch.untrusted_labels | self._batch.untrusted_labels,
                    counted=_commonest(batch.counted, self._batch.counted),
                    failures=(batch.failures + self._batch.failures)[-_MAX_HELD:],
                )
            except Exception:  # it would fail again, and statistics must not stop the server
                logger.exception("a batch of the record was lost")

    @property
    def _minute(self) -> int:
        return int(self._clock()) // 60


def _add(counter: dict[_Counted, int], which: _Counted, amount: int) -> None:
    if len(counter) < _MAX_USES_HELD or which in counter:
        counter[which] += amount


@functools.cache
def _latency_name(outcome: Outcome, bound: float) -> str:
    return f"{outcome}:{bound}"


def _commonest(older: dict[_Counted, int], newer: dict[_Counted, int]) -> dict[_Counted, int]:
    return new_counter((Counter(older) + Counter(newer)).most_common(_MAX_USES_HELD))


def _newest_that_fit(requests: list[Row]) -> list[Row]:
    sizes = accumulate(len(row["body"]) for row in reversed(requests[-_MAX_HELD:]))
    return requests[len(requests) - sum(size <= _MAX_HELD_BYTES for size in sizes) :]
