"""A worker's life: offer its toolchain, take jobs, follow a swapped assembler, and drain."""

import asyncio
import contextlib
import logging
import os
import socket
import sys

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import COMPILERS, queues_of
from cukiln_core.deadline import CLOSING_SECONDS, end_within
from cukiln_core.errors import Error
from cukiln_core.jobs import WORKERS_HASH, Heartbeat, published_name
from cukiln_core.limits import MIB
from cukiln_core.settings import ServiceSettings
from cukiln_core.wheel_tags import own_tag
from cukiln_store.failover import follow_failovers
from cukiln_store.shared_cache import RedisTier, open_shared_cache
from cukiln_worker.added_compilers import AddedCompilers
from cukiln_worker.build import Builder
from cukiln_worker.capabilities import Capabilities, find_capabilities
from cukiln_worker.gpu.load_check import Gpus
from cukiln_worker.queue.attempts import Attempts
from cukiln_worker.queue.connections import check_settings, connect
from cukiln_worker.queue.consumer import QueueConsumer
from cukiln_worker.queue.job import JobRunner
from cukiln_worker.queue.mismatch import keep_watching_for_mismatch
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.runner import Sandbox
from cukiln_worker.stopping import Stop, run_until

logger = logging.getLogger("cukiln.worker")

# Short, since a job can do without the cache, and its client is waiting.
_CACHE_SECONDS = 3
_WITHDRAW_SECONDS = 1


async def run_worker(settings: ServiceSettings) -> None:
    """Serves until SIGINT, or until SIGTERM and the end of its running jobs."""
    jobs = settings.slots * len(COMPILERS)
    async with (
        connect(str(settings.redis_cache_url), "cache", jobs, _CACHE_SECONDS) as cache,
        connect(str(settings.redis_queue_url), "queue", jobs) as queue,
        contextlib.aclosing(Gpus()) as gpus,
    ):
        limits = Limits(settings.job_seconds, settings.job_memory_mb * MIB)
        with contextlib.closing(Sandbox(limits)) as sandbox, open_shared_cache(cache) as store:
            worker = _Worker(settings, sandbox, gpus, store, queue)
            await asyncio.to_thread(check_settings, str(settings.redis_cache_url), "cache")
            await asyncio.to_thread(check_settings, str(settings.redis_queue_url), "queue")
            reconnects = (
                (settings.redis_cache_url, cache.connection_pool.disconnect),
                (settings.redis_queue_url, worker.reconnect),
            )
            ended = asyncio.Event()
            following = [
                asyncio.create_task(run_until(ended, follow_failovers(str(url), reconnect)))
                for url, reconnect in reconnects
            ]
            try:
                await worker.run()
            finally:
                end_within(CLOSING_SECONDS, status=1 if sys.exception() else 0)
                ended.set()
                await asyncio.wait(following)


class _Worker:
    def __init__(
        self,
        settings: ServiceSettings,
        sandbox: Sandbox,
        gpus: Gpus,
        cache: RedisTier,
        queue: Redis,
    ) -> None:
        self._settings, self._lease = settings, settings.lease
        self._sandbox, self._gpus = sandbox, gpus
        self._cache, self._queue = cache, queue
        self._name = f"{socket.gethostname()}-{os.getpid()}"
        self._attempts = Attempts(queue, settings.job_seconds)
        self._slots = {stage: asyncio.Semaphore(settings.slots) for stage in COMPILERS}
        self._consumers: dict[tuple[str, Builder], QueueConsumer] = {}
        self._stop = Stop()
        self._stop.follow_signals(settings.drain_seconds)

    async def run(self) -> None:
        finding = find_capabilities(self._sandbox, self._gpus, self._settings)
        while capabilities := await run_until(self._stop.draining, finding):
            await self._serve(capabilities)
            if self._stop.draining.is_set():
                return
            logger.warning("a compiler's files changed; identifying it again")
            finding = self._find_capabilities_again()

    async def reconnect(self) -> None:
        await self._queue.connection_pool.disconnect()
        for consumer in self._consumers.values():
            consumer.renew()

    async def _find_capabilities_again(self) -> Capabilities:
        """Looks for the compilers until that works.

        A half-installed compiler or a full disk may well be put right.
        """
        while True:
            try:
                return await find_capabilities(self._sandbox, self._gpus, self._settings)
            except (Error, OSError) as error:
                logger.warning("no job can be taken for now: %s", error)
                await asyncio.sleep(self._lease.heartbeat_seconds)

    async def _serve(self, own: Capabilities) -> None:
        added = AddedCompilers(self._settings, own, self._queue)
        await added.refresh()
        async with asyncio.TaskGroup() as tasks:
            background = (
                self._sandbox.keep_responsive(),
                added.keep_following(),
                keep_watching_for_mismatch(self._queue, self._lease),
            )
            running = [
                tasks.create_task(run_until(self._stop.draining, each)) for each in background
            ]
            try:
                await run_until(self._stop.draining, self._send_heartbeats(own, added, tasks))
            finally:
                for task in running:
                    task.cancel()
                self._consume([], tasks)
            with contextlib.suppress(RedisError, TimeoutError):
                await asyncio.wait_for(
                    self._queue.hdel(WORKERS_HASH, self._name), _WITHDRAW_SECONDS
                )

    def _consume(self, offers: list[Capabilities], tasks: asyncio.TaskGroup) -> None:
        """Takes the jobs of these offers from now on, and no others. Running jobs go on."""
        builders = {
            name: offer.builders[stage]
            for offer in reversed(offers)  # so that the first has a queue that several could take
            for name, stage in queues_of(offer.toolchain).items()
        }
        wanted = set(builders.items())
        for which in self._consumers.keys() - wanted:
            self._consumers.pop(which).close()
        for name, builder in wanted - self._consumers.keys():
            parts = self._attempts, self._cache, self._queue, self._slots[builder.compiler.stage]
            runner = JobRunner(self._name, self._settings, builder, *parts)
            self._consumers[name, builder] = consumer = QueueConsumer(
                name, runner, self._stop.halting
            )
            tasks.create_task(consumer.run())

    async def _send_heartbeats(
        self, own: Capabilities, added: AddedCompilers, tasks: asyncio.TaskGroup
    ) -> None:
        """Sends heartbeats until a compiler changes.

        Renews the consumers when the queue is back, or was emptied.
        """
        was_listed = was_away = False
        while not own.are_stale():
            self._consume(offers := [own, *added.offered.values()], tasks)
            self._sandbox.became_ready.clear()
            try:
                is_new = await self._send_heartbeat(offers)
            except RedisError as error:
                logger.warning("the queue cannot be reached: %s", error)
                was_away = True
            else:
                if was_away or (was_listed and is_new):
                    for consumer in self._consumers.values():
                        consumer.renew()
                was_listed, was_away = True, False
            # Sooner after a recovery, or /readyz would still fail while compiles are served.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._lease.heartbeat_seconds):
                    await self._sandbox.became_ready.wait()

    async def _send_heartbeat(self, offers: list[Capabilities]) -> bool:
        """Says whether Redis did not know of this worker."""
        installed = [
            builder.installation for offer in offers for builder in offer.builders.values()
        ]
        published = {
            topic: content for each in installed for topic, content in each.published.items()
        }
        for topic, content in published.items():
            if not await self._queue.exists(published_name(topic)):
                await self._queue.set(published_name(topic), content)
        heartbeat = Heartbeat(
            name=self._name,
            slots=self._settings.slots,
            toolchains=[offer.toolchain for offer in offers],
            missing_confinement=self._sandbox.missing_confinement,
            gpus=self._gpus.targets,
            identities={k: v for offer in offers for k, v in offer.identities.items()},
            is_ready=self._sandbox.is_ready,
            installs=bool(self._settings.install_toolchains),
            published=list(published),
            wheel_tag=own_tag(),
        )
        now, _ = await self._queue.time()  # Redis's clock, so that hosts need not agree on the time
        return bool(
            await self._queue.hset(WORKERS_HASH, self._name, b"%d %s" % (now, heartbeat.to_bytes()))
        )
