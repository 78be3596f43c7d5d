"""One job, from the queue to the cache: build the entry, store it, and tell the servers."""

import asyncio
import contextlib
import json
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.entries import encode_entry
from cukiln_core.jobs import JobEvent, events_channel
from cukiln_core.replies import Failure
from cukiln_core.requests import TRIAL_FIELD, Key, Request, is_shared, key_of
from cukiln_core.settings import ServiceSettings
from cukiln_core.writers import worker_writer
from cukiln_store.failover import database_of
from cukiln_store.shared_cache import RedisTier, Stored, read_entry
from cukiln_store.store import StoreError
from cukiln_worker.build import Builder
from cukiln_worker.queue.attempts import Attempts

logger = logging.getLogger("cukiln.worker")


@dataclass
class JobRunner:
    worker: str
    settings: ServiceSettings
    builder: Builder
    attempts: Attempts
    cache: RedisTier
    queue: Redis
    free_slots: asyncio.Semaphore  # one for all the compilers of a stage
    _locks: WeakValueDictionary[Key, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def __post_init__(self) -> None:
        self.stage = self.builder.compiler.stage

    async def run(self, sent: bytes) -> None:
        key, request, is_kept = await asyncio.to_thread(self._parse, sent)
        # A queue that has lost its data knows neither which jobs run here, nor how many.
        async with self._locks.setdefault(key, asyncio.Lock()), self.free_slots:
            await self._publish(await self._obtain(key, request, is_kept))

    def _parse(self, sent: bytes) -> tuple[Key, Request, bool]:
        request = self.builder.compiler.request_type.from_json(members := json.loads(sent))
        trial = members.get(TRIAL_FIELD)
        return trial or key_of(request), request, is_shared(request) and not trial

    async def _obtain(self, key: Key, request: Request, is_kept: bool) -> JobEvent:
        # A job may be queued again in the moment between its end and its waiters hearing of it.
        if stored := await read_entry(self.cache, key):
            return JobEvent(key, self.stage, self.worker, None, 0, entry=stored.encoded)
        try:
            async with self.attempts.one_more(key, self.stage):
                return await self._build(key, request, is_kept)
        except Failure as given_up:
            logger.warning("%s was %s", key, given_up.log)
            return JobEvent(key, self.stage, self.worker, None, 0, failure=given_up)

    async def _build(self, key: Key, request: Request, is_kept: bool) -> JobEvent:
        run, started = uuid.uuid4().hex, time.monotonic()
        compiler_seconds = 0.0

        def compiler_has_run(seconds: float) -> None:
            nonlocal compiler_seconds
            compiler_seconds = seconds

        def progress() -> JobEvent:
            event = JobEvent(key, self.stage, self.worker, run, time.monotonic() - started)
            return event._replace(compiler_seconds=compiler_seconds)

        reporting = asyncio.create_task(self._keep_reporting(progress))
        try:
            built = await self.builder.build(request, compiler_has_run)
            built = built._replace(writer=worker_writer(self.worker))
            entry = await asyncio.to_thread(encode_entry, built)
        except Failure as failure:
            return progress()._replace(failure=failure)
        except Exception as error:
            # Unless they are told, the servers queue the job again for as long as anyone waits.
            logger.exception("%s could not be run", key)
            broken = Failure("unavailable", f"the worker could not run the job: {error}")
            return progress()._replace(failure=broken)
        finally:
            reporting.cancel()
        try:
            if is_kept:  # an upload may have come first
                entry = (await self.cache.add(Stored(built, entry))).encoded
        except StoreError as error:
            logger.warning("%s was built but could not be stored: %s", key, error)
        return progress()._replace(entry=entry)

    async def _keep_reporting(self, progress: Callable[[], JobEvent]) -> None:
        while True:
            await self._publish(progress())
            await asyncio.sleep(self.settings.lease.heartbeat_seconds)

    async def _publish(self, event: JobEvent) -> None:
        # Waiters also poll the cache, so a lost event costs only time.
        with contextlib.suppress(RedisError):
            await self.queue.publish(events_channel(database_of(self.queue)), event.to_bytes())
