"""A worker's life: announce its toolchain, take jobs, and follow a swapped assembler."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from dataclasses import dataclass
from datetime import timedelta

from docket import Docket, Worker
from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_core.errors import ConfigurationError
from cukiln_core.jobs import (
    ANNOUNCE_SECONDS,
    LEASE_SECONDS,
    TASK_NAME,
    WORKERS_HASH,
    Announcement,
    Stage,
)
from cukiln_core.limits import SILENCE_SECONDS
from cukiln_core.replies import Failure
from cukiln_core.toolchains import Toolchain
from cukiln_worker.build import Builder
from cukiln_worker.compilers.cutile.encodings import encoding_mismatches
from cukiln_worker.compilers.cutile.probing import describe_toolchain
from cukiln_worker.compilers.cutile.versions import why_unsupported
from cukiln_worker.compilers.nvrtc.install import find_nvrtc
from cukiln_worker.compilers.toolkit import find_toolkit
from cukiln_worker.job import JobRunner
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.runner import Sandbox

logger = logging.getLogger("cukiln.worker")


@dataclass(frozen=True)
class WorkerSettings:
    cache_url: str
    queue_url: str
    slots: int
    job_seconds: float
    job_memory_bytes: int


async def run_worker(settings: WorkerSettings) -> None:
    """Serves until SIGINT or SIGTERM."""
    if reason := why_unsupported():
        raise ConfigurationError(reason)
    if mismatches := encoding_mismatches():
        raise ConfigurationError(f"this cuda-tile encodes Tile IR wrongly: {'; '.join(mismatches)}")
    serving = asyncio.create_task(_serve(settings))
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, serving.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await serving


async def _serve(settings: WorkerSettings) -> None:
    sandbox = Sandbox(Limits(settings.job_seconds, settings.job_memory_bytes))
    async with (
        Redis.from_url(settings.cache_url, socket_timeout=SILENCE_SECONDS) as cache,
        Redis.from_url(settings.queue_url, socket_timeout=SILENCE_SECONDS) as queue,
    ):
        with contextlib.closing(sandbox):
            while True:
                (builders, toolchain), _ = await asyncio.gather(
                    asyncio.to_thread(_inspect_compilers, sandbox), sandbox.start()
                )
                if "landlock" in sandbox.missing_confinement:
                    # Nothing else would keep an #include from reading this machine's files.
                    toolchain = toolchain._replace(nvrtc=None)
                name = f"{socket.gethostname()}-{os.getpid()}"
                ours = Announcement(name, settings.slots, toolchain, sandbox.missing_confinement)
                await _serve_toolchain(settings, ours, builders, cache, queue)
                logger.warning("a compiler's files changed; identifying it again")


def _inspect_compilers(sandbox: Sandbox) -> tuple[dict[Stage, Builder], Toolchain]:
    if not (toolkit := find_toolkit()):
        raise ConfigurationError("a worker needs tileiras: install cuKiln with its `worker` extra")
    builder = Builder(sandbox, toolkit)
    builders: dict[Stage, Builder] = {"frontend": builder, "assembler": builder}
    try:
        toolchain = describe_toolchain(toolkit, toolkit.identity())
    except Failure as failure:
        raise ConfigurationError(f"{toolkit.program} does not work: {failure.log}") from failure
    if nvrtc := find_nvrtc():
        builders["nvrtc"] = Builder(sandbox, nvrtc)
        toolchain = toolchain._replace(nvrtc=nvrtc.identity())
    return builders, toolchain


async def _serve_toolchain(
    settings: WorkerSettings,
    ours: Announcement,
    builders: dict[Stage, Builder],
    cache: Redis,
    queue: Redis,
) -> None:
    for mechanism in ours.missing_confinement:
        logger.warning("%s is not available here, so jobs are not fully confined", mechanism)
    async with asyncio.TaskGroup() as tasks:
        lanes = [
            tasks.create_task(
                _take_jobs(
                    settings, name, JobRunner(ours.name, stage, builders[stage], cache, queue)
                )
            )
            for name, stage in ours.queues.items()
        ]
        try:
            # NVRTC has thousands of headers, so it is looked at only around its own jobs.
            while not (
                builders["assembler"].is_stale() or any(b.was_stale for b in builders.values())
            ):
                await _announce(queue, ours)
                await asyncio.sleep(ANNOUNCE_SECONDS)
        finally:
            with contextlib.suppress(RedisError):
                await queue.hdel(WORKERS_HASH, ours.name)
        for lane in lanes:
            lane.cancel()


async def _announce(queue: Redis, ours: Announcement) -> None:
    try:
        # Redis's clock, so that hosts need not agree on the time.
        now, _ = await queue.time()
        await queue.hset(WORKERS_HASH, ours.name, b"%d %s" % (now, ours.to_bytes()))
    except RedisError as error:
        logger.warning("the queue cannot be reached: %s", error)


async def _take_jobs(settings: WorkerSettings, queue_name: str, runner: JobRunner) -> None:
    """Each stage has a queue of its own, so a frontend job never waits behind a long assembly."""
    async with Docket(queue_name, settings.queue_url, execution_ttl=timedelta(0)) as docket:
        docket.register(runner.run, names=[TASK_NAME])
        async with Worker(
            docket,
            name=runner.worker,
            concurrency=settings.slots,
            redelivery_timeout=timedelta(seconds=LEASE_SECONDS),
            reconnection_delay=timedelta(seconds=1),
            schedule_automatic_tasks=False,
        ) as worker:
            await worker.run_forever()
