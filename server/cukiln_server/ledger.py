"""Collects what happens in memory and writes it in batches, so that no request waits for SQL."""

import asyncio
import logging
import time
from dataclasses import replace

from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.entries import CubinEntry
from cukiln_core.jobs import JobEvent
from cukiln_core.requests import Request
from cukiln_server.database import Batch, CountKind, Database, Totals

logger = logging.getLogger("cukiln.server")

_FLUSH_SECONDS = 0.5
# While SQL is failing, only this many of the newest records of each sort are held.
_MOST_HELD = 1000


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._batch = Batch()
        self._flushing = asyncio.Lock()
        self._is_failing = False

    def count(self, kind: CountKind, name: str, times: int = 1) -> None:
        self._batch.counts[int(time.time()) // 60, kind, name] += times

    def record_run(self, event: JobEvent) -> None:
        self._batch.runs.append(replace(event, entry=b""))

    def record_request(self, request: Request, entry: CubinEntry) -> None:
        self._batch.requests.append((request, entry))

    async def totals(self) -> Totals:
        await self.flush()
        return await asyncio.to_thread(self._database.totals)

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
                await asyncio.to_thread(self._database.write, batch)
                self._is_failing = False
            except SQLAlchemyError as error:
                if not self._is_failing:
                    logger.warning("SQL is failing: %s", getattr(error, "orig", error))
                self._is_failing = True
                self._batch = Batch(
                    (batch.requests + self._batch.requests)[-_MOST_HELD:],
                    (batch.runs + self._batch.runs)[-_MOST_HELD:],
                    batch.counts + self._batch.counts,
                )
