"""Which workers are alive, from their heartbeats in the queue's Redis."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import NamedTuple

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import queues_of
from cukiln_core.jobs import (
    INSTALLS_HASH,
    UNREADABLE,
    WORKERS_HASH,
    Heartbeat,
    Install,
    Lease,
    published_name,
)
from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import canonical_json
from cukiln_core.wheel_tags import describe, suits
from cukiln_server.schemas import InstallState

logger = logging.getLogger("cukiln.server")

_MAX_INSTALLS = 16


class Capacity(NamedTuple):
    slots: int
    queues: set[str]  # all whose jobs take those slots
    displaces: bool = False  # whether a slot counts as idle if its job would give it up


class WorkerRegistry:
    def __init__(self, redis: Redis, lease: Lease) -> None:
        self._lease = lease
        self._redis = redis
        self.workers: list[Heartbeat] = []
        self.mismatched: list[str] = []  # the names of live workers of another protocol

    @property
    def toolchains(self) -> list[Toolchain]:
        return _distinct(each for worker in self.workers for each in worker.toolchains)

    @property
    def default_toolchains(self) -> list[Toolchain]:
        """Gives the workers' own, without those that were added to them."""
        return _distinct(worker.toolchain for worker in self.workers)

    @property
    def installers(self) -> list[str]:
        """Gives the wheel tags of the workers that install on demand."""
        return sorted({worker.wheel_tag for worker in self.workers if worker.installs})

    def stages(self) -> dict[str, str]:
        """Gives the stage of each queue that a live worker consumes."""
        return dict(item for each in self.toolchains for item in queues_of(each).items())

    def slots(self, queue: str) -> int:
        return self.capacity(queue).slots

    def capacity(self, queue: str) -> Capacity:
        slots, rivals = 0, set()
        for worker in self.workers:
            stages = dict(item for each in worker.toolchains for item in queues_of(each).items())
            if queue in stages:
                slots += worker.slots
                rivals |= {name for name, stage in stages.items() if stage == stages[queue]}
        return Capacity(slots, rivals)

    async def ask_to_install(
        self, wanted: Install, dry_run: bool = False
    ) -> tuple[InstallState, str]:
        """Gives the state, and the cause of a failure. May raise RedisError."""
        if not (installers := self.installers):
            return "off", ""
        if not any(suits(wanted.wheel_tags, each) for each in installers):
            await self._redis.hdel(INSTALLS_HASH, wanted.name)  # a suitable worker may have left
            theirs, ours = describe(wanted.wheel_tags), describe(installers)
            return "unsuitable", f"its wheel is for {theirs}, and the workers have {ours}"
        if isinstance(failure := await self._redis.get(wanted.failure_name), bytes):
            return "failed", failure.decode(errors="replace")
        waiting = await self._redis.hkeys(INSTALLS_HASH)
        if len(waiting) >= _MAX_INSTALLS and wanted.name.encode() not in waiting:
            return "failed", f"{_MAX_INSTALLS} other installs are waiting"
        if dry_run:
            return "possible", ""
        await self._redis.hsetnx(INSTALLS_HASH, wanted.name, canonical_json(wanted))
        return "installing", ""

    def identity(self, fingerprint: str) -> str | None:
        return next(filter(None, (each.identities.get(fingerprint) for each in self.workers)), None)

    async def published(self, topic: str) -> bytes | None:
        """Gives what a worker has published of one of its compilers. May raise RedisError."""
        content = await self._redis.get(published_name(topic))
        return content if isinstance(content, bytes) else None

    async def refresh(self) -> None:
        workers, mismatched = [], []
        for name, heartbeat in (await self._live_heartbeats()).items():
            try:
                workers.append(Heartbeat.from_bytes(heartbeat))
            except UNREADABLE:
                mismatched.append(name)
                if name not in self.mismatched:
                    logger.warning("the worker %s %s", name, WORKER_MISMATCH)
        self.workers, self.mismatched = workers, mismatched

    async def _live_heartbeats(self) -> dict[str, bytes]:
        """Gives the heartbeats by the worker's name, and deletes those older than a lease."""
        live = {}
        with contextlib.suppress(RedisError):
            now, _ = await self._redis.time()
            for name, said in (await self._redis.hgetall(WORKERS_HASH)).items():
                assert isinstance(name, bytes) and isinstance(said, bytes)
                heard_at, _, heartbeat = said.partition(b" ")
                if now - int(heard_at) <= self._lease.seconds:
                    live[name.decode(errors="replace")] = heartbeat
                else:
                    await self._redis.hdel(WORKERS_HASH, name)
        return live

    async def keep_refreshing(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(self._lease.heartbeat_seconds)


def _distinct(toolchains: Iterable[Toolchain]) -> list[Toolchain]:
    return list({repr(toolchain): toolchain for toolchain in toolchains}.values())
