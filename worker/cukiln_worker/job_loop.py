"""A worker's life: offer its toolchain, take jobs, follow a swapped assembler, and drain."""

import asyncio
import contextlib
import logging
import os
import socket

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.registry import queues_of
from cukiln_core.errors import Error
from cukiln_core.jobs import WORKERS_HASH, Heartbeat, published_name
from cukiln_core.limits import MIB
from cukiln_core.settings import ServiceSettings
from cukiln_store.shared_cache import open_shared_cache
from cukiln_store.store import Store
from cukiln_worker.capabilities import Capabilities, find_capabilities
from cukiln_worker.gpu.load_check import Gpus
from cukiln_worker.queue.attempts import Attempts
from cukiln_worker.queue.connections import check_password, connect
from cukiln_worker.queue.consumer import QueueConsumer
from cukiln_worker.queue.job import JobRunner
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.runner import Sandbox
from cukiln_worker.stopping import Stop, run_until

logger = logging.getLogger("cukiln.worker")

# Short, since a job can do without the cache, and its client is waiting.
_CACHE_SECONDS = 3
_WITHDRAW_SECONDS = 1


async def run_worker(settings: ServiceSettings) -> None:
    """Serves until SIGINT, or until SIGTERM and the end of its running jobs."""
    async with (
        connect(str(settings.redis_cache_url), "cache", _CACHE_SECONDS) as cache,
        connect(str(settings.redis_queue_url), "queue") as queue,
        contextlib.aclosing(Gpus()) as gpus,
    ):
        limits = Limits(settings.job_seconds, settings.job_memory_mb * MIB)
        with contextlib.closing(Sandbox(limits)) as sandbox, open_shared_cache(cache) as store:
            worker = _Worker(settings, sandbox, gpus, store, queue)
            await check_password(cache, "cache")
            await check_password(queue, "queue")
            await worker.run()


class _Worker:
    def __init__(
        self, settings: ServiceSettings, sandbox: Sandbox, gpus: Gpus, cache: Store, queue: Redis
    ) -> None:
        self._settings, self._lease = settings, settings.lease
        self._sandbox, self._gpus = sandbox, gpus
        self._cache, self._queue = cache, queue
        self._name = f"{socket.gethostname()}-{os.getpid()}"
        self._stop = Stop()
        self._stop.follow_signals(settings.drain_seconds)

    async def run(self) -> None:
        finding = find_capabilities(self._sandbox, self._gpus, self._settings.allow_unconfined)
        while capabilities := await run_until(self._stop.draining, finding):
            await self._serve(capabilities)
            if self._stop.draining.is_set():
                return
            logger.warning("a compiler's files changed; identifying it again")
            finding = self._find_capabilities_again()

    async def _find_capabilities_again(self) -> Capabilities:
        """A half-installed compiler or a full disk may well be put right."""
        allow_unconfined = self._settings.allow_unconfined
        while True:
            try:
                return await find_capabilities(self._sandbox, self._gpus, allow_unconfined)
            except (Error, OSError) as error:
                logger.warning("no job can be taken for now: %s", error)
                await asyncio.sleep(self._lease.heartbeat_seconds)

    async def _serve(self, capabilities: Capabilities) -> None:
        settings, queue, consumers = self._settings, self._queue, []
        attempts = Attempts(queue, settings.job_seconds)
        for name, stage in queues_of(capabilities.toolchain).items():
            builder = capabilities.builders[stage]
            runner = JobRunner(self._name, settings, builder, attempts, self._cache, queue)
            consumers.append(QueueConsumer(name, runner, self._stop.halting))
        async with asyncio.TaskGroup() as tasks:
            for consumer in consumers:
                tasks.create_task(consumer.run())
            watchdog = tasks.create_task(self._sandbox.keep_responsive())
            try:
                await run_until(self._stop.draining, self._send_heartbeats(capabilities, consumers))
            finally:
                watchdog.cancel()
                for consumer in consumers:
                    consumer.close()
            with contextlib.suppress(RedisError, TimeoutError):
                await asyncio.wait_for(queue.hdel(WORKERS_HASH, self._name), _WITHDRAW_SECONDS)

    async def _send_heartbeats(self, offer: Capabilities, consumers: list[QueueConsumer]) -> None:
        """Until a compiler changes. Renews the consumers when the queue is back, or was emptied."""
        slots, missing = self._settings.slots, self._sandbox.missing_confinement
        ours = Heartbeat(
            self._name, slots, offer.toolchain, missing, offer.gpus, offer.identities()
        )
        queue, was_listed, was_away = self._queue, False, False
        while not offer.are_stale():
            try:
                await self._publish(offer)
                # Redis's clock, so that hosts need not agree on the time.
                now, _ = await queue.time()
                said = ours._replace(is_ready=self._sandbox.is_ready).to_bytes()
                is_new = await queue.hset(WORKERS_HASH, self._name, b"%d %s" % (now, said))
            except RedisError as error:
                logger.warning("the queue cannot be reached: %s", error)
                was_away = True
            else:
                if was_away or (was_listed and is_new):
                    for consumer in consumers:
                        consumer.renew()
                was_listed, was_away = True, False
            await asyncio.sleep(self._lease.heartbeat_seconds)

    async def _publish(self, capabilities: Capabilities) -> None:
        for builder in capabilities.builders.values():
            for topic, content in builder.installation.published.items():
                if not await self._queue.exists(published_name(topic)):
                    await self._queue.set(published_name(topic), content)
