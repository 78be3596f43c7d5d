"""Every toolchain that the farm has had. Entries outlive their workers, so SQL keeps these."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping

from redis.exceptions import RedisError
from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.jobs import UNREADABLE
from cukiln_core.toolchains import ANY, Toolchain, choose_toolchain
from cukiln_core.values import canonical_json
from cukiln_server.db import toolchains as table
from cukiln_server.db.database import Database
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.scheduler.worker_registry import WorkerRegistry

_SYNC_SECONDS = 1.0
_TIME_STEP_SECONDS = 60  # how exactly SQL knows when a toolchain last was a default


class ToolchainCatalog:
    def __init__(
        self, registry: WorkerRegistry, database: Database, clock: Callable[[], float] = time.time
    ) -> None:
        self._registry, self._database, self._clock = registry, database, clock
        self._default_at: dict[str, float] = {}  # by the toolchain's JSON; 0 if it never was one
        self._saved_topics: set[str] = set()

    def all(self, default_since: float = 0) -> list[Toolchain]:
        self._note_live_toolchains()
        found = []
        for body in (body for body, at in self._default_at.items() if at >= default_since):
            with contextlib.suppress(*UNREADABLE):
                found.append(Toolchain.from_json(json.loads(body)))
        return found

    def choose(self, frontend: str | None, required: Mapping[str, str]) -> Toolchain | None:
        """Picks a live toolchain if possible, and else one whose entries may still be there."""
        latest = max(self._default_at.values(), default=0)
        last_in_use = self.all(default_since=max(1, latest - 2 * _TIME_STEP_SECONDS))
        lists = [self._registry.toolchains, last_in_use, self.all()]
        if ANY in required.values():
            # A worker's own comes first, or one client's install would change what others get.
            lists.insert(0, self._registry.default_toolchains)
        return next(
            filter(None, (choose_toolchain(each, frontend, required) for each in lists)), None
        )

    async def published(self, topic: str) -> bytes | None:
        """Gives what a worker has published, from Redis or else from SQL.

        May raise SQLAlchemyError.
        """
        with contextlib.suppress(RedisError):
            if content := await self._registry.published(topic):
                return content
        return await in_sql_thread(self._database.run, table.read_published, topic)

    async def sync(self) -> None:
        """Writes what this server has seen, and learns what others have."""
        self._note_live_toolchains()
        with contextlib.suppress(SQLAlchemyError, RedisError):
            stored = await in_sql_thread(self._database.run, table.read_toolchains)
            newer = {
                body: at
                for body, at in self._default_at.items()
                if at - stored.get(body, -math.inf) > _TIME_STEP_SECONDS
            }
            self._learn(stored)
            if newer:
                await in_sql_thread(self._database.run, table.write_toolchains, newer)
            topics = {topic for worker in self._registry.workers for topic in worker.published}
            for topic in topics - self._saved_topics:
                if content := await self._registry.published(topic):
                    await in_sql_thread(self._database.run, table.write_published, topic, content)
                    self._saved_topics.add(topic)

    async def keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await self.sync()

    def _note_live_toolchains(self) -> None:
        registry = self._registry
        for toolchains, at in (
            (registry.toolchains, 0),
            (registry.default_toolchains, self._clock()),
        ):
            self._learn({canonical_json(each.to_json()).decode(): at for each in toolchains})

    def _learn(self, seen: Mapping[str, float]) -> None:
        for body, at in seen.items():
            self._default_at[body] = max(at, self._default_at.get(body, 0))
