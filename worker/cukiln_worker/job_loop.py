"""A worker's life: announce its toolchain, take jobs, follow a swapped assembler, and drain."""

import asyncio
import contextlib
import logging
import os
import socket
from dataclasses import dataclass

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.errors import ConfigurationError, Error
from cukiln_core.jobs import ANNOUNCE_SECONDS, WORKERS_HASH, Announcement, toolkit_includes_name
from cukiln_store.circuit_breaker import CircuitBreaker
from cukiln_store.redis_store import RedisStore
from cukiln_store.store import Store
from cukiln_worker.abilities import Abilities, find_abilities
from cukiln_worker.attempts import Attempts
from cukiln_worker.compilers.cutile.encodings import encoding_mismatches
from cukiln_worker.compilers.cutile.versions import why_unsupported
from cukiln_worker.connections import check_password, connect
from cukiln_worker.gpu.load_check import Gpus
from cukiln_worker.job import JobRunner
from cukiln_worker.lane import Lane
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.runner import Sandbox
from cukiln_worker.stopping import Stop, run_until

logger = logging.getLogger("cukiln.worker")

# Short, since a job can do without the cache, and its client is waiting.
_CACHE_SECONDS = 3


@dataclass(frozen=True, repr=False)  # the URLs may hold passwords
class WorkerSettings:
    cache_url: str
    queue_url: str
    slots: int
    job_seconds: float
    job_memory_bytes: int
    drain_seconds: float = 0
    allow_unconfined: bool = True


async def run_worker(settings: WorkerSettings) -> None:
    """Serves until SIGINT, or until SIGTERM and the end of its running jobs."""
    if reason := why_unsupported():
        raise ConfigurationError(reason)
    if mismatches := encoding_mismatches():
        raise ConfigurationError(f"this cuda-tile encodes Tile IR wrongly: {'; '.join(mismatches)}")
    stop = Stop()
    stop.follow_signals(settings.drain_seconds)
    sandbox = Sandbox(Limits(settings.job_seconds, settings.job_memory_bytes))
    async with (
        connect(settings.cache_url, "cache", _CACHE_SECONDS) as cache,
        connect(settings.queue_url, "queue") as queue,
        contextlib.aclosing(Gpus()) as gpus,
    ):
        await check_password(cache, "cache")
        await check_password(queue, "queue")
        with (
            contextlib.closing(sandbox),
            contextlib.closing(CircuitBreaker(RedisStore(cache))) as store,
        ):
            finding = find_abilities(sandbox, gpus, settings.allow_unconfined)
            while abilities := await run_until(stop.draining, finding):
                name, missing = f"{socket.gethostname()}-{os.getpid()}", sandbox.missing_confinement
                ours = Announcement(
                    name,
                    settings.slots,
                    abilities.toolchain,
                    missing,
                    abilities.gpus,
                    abilities.identities(),
                )
                await _serve_toolchain(settings, stop, ours, abilities, sandbox, store, queue)
                if stop.draining.is_set():
                    return
                logger.warning("a compiler's files changed; identifying it again")
                finding = _find_abilities_again(sandbox, gpus, settings.allow_unconfined)


async def _find_abilities_again(sandbox: Sandbox, gpus: Gpus, allow_unconfined: bool) -> Abilities:
    """A half-installed compiler or a full disk may well be put right."""
    while True:
        try:
            return await find_abilities(sandbox, gpus, allow_unconfined)
        except (Error, OSError) as error:
            logger.warning("no job can be taken for now: %s", error)
            await asyncio.sleep(ANNOUNCE_SECONDS)


async def _serve_toolchain(
    settings: WorkerSettings,
    stop: Stop,
    ours: Announcement,
    abilities: Abilities,
    sandbox: Sandbox,
    cache: Store,
    queue: Redis,
) -> None:
    attempts, lanes = Attempts(queue, settings.job_seconds), []
    for name, stage in ours.queues.items():
        builder = abilities.builders[stage]
        runner = JobRunner(ours.name, stage, ours.slots, builder, attempts, cache, queue)
        lanes.append(Lane(settings.queue_url, name, runner, stop.halting))
    async with asyncio.TaskGroup() as tasks:
        for lane in lanes:
            tasks.create_task(lane.run())
        watchdog = tasks.create_task(sandbox.keep_responsive())
        try:
            await run_until(stop.draining, _keep_announcing(queue, ours, abilities, sandbox, lanes))
        finally:
            watchdog.cancel()
            for lane in lanes:
                lane.close()
        with contextlib.suppress(RedisError, TimeoutError):
            await asyncio.wait_for(queue.hdel(WORKERS_HASH, ours.name), ANNOUNCE_SECONDS)


async def _keep_announcing(
    queue: Redis, ours: Announcement, abilities: Abilities, sandbox: Sandbox, lanes: list[Lane]
) -> None:
    """Until a compiler changes. Renews the lanes when the queue is back, or was emptied."""
    was_announced = was_away = False
    while not abilities.are_stale():
        try:
            if ours.toolchain.nvrtc:
                name = toolkit_includes_name(ours.toolchain.nvrtc)
                if not await queue.exists(name):
                    await queue.set(name, abilities.toolkit_includes)
            # Redis's clock, so that hosts need not agree on the time.
            now, _ = await queue.time()
            said = ours._replace(is_ready=sandbox.is_ready).to_bytes()
            is_new = await queue.hset(WORKERS_HASH, ours.name, b"%d %s" % (now, said))
        except RedisError as error:
            logger.warning("the queue cannot be reached: %s", error)
            was_away = True
        else:
            if was_away or (was_announced and is_new):
                for lane in lanes:
                    lane.renew()
            was_announced, was_away = True, False
        await asyncio.sleep(ANNOUNCE_SECONDS)
