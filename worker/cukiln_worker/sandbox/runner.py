"""The worker's end of the sandbox: gives each job to the fork server that suits its compiler."""

import asyncio
import logging
import os
import time

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_core.errors import Error
from cukiln_core.replies import Failure
from cukiln_core.values import Json
from cukiln_worker.sandbox.child import Progress
from cukiln_worker.sandbox.confinement import Limits
from cukiln_worker.sandbox.fork_server_process import ForkServerProcess

logger = logging.getLogger("cukiln.worker")

_PING_INTERVAL_SECONDS = 1
# After this a dedicated fork server gives its memory back. A new one starts in about half a second.
_IDLE_SECONDS = 600


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._shared = ForkServerProcess(limits)
        # By the fingerprint of the compiler's files, so other files never meet an earlier import.
        self._dedicated: dict[str, ForkServerProcess] = {}
        self.became_ready = self._shared.became_ready

    @property
    def is_ready(self) -> bool:
        return self._shared.is_ready

    @property
    def missing_confinement(self) -> list[str]:
        return self._shared.missing_confinement or []

    async def start(self) -> None:
        """Starts the shared fork server unless it is running, and waits until it is warm."""
        await self._shared.start()

    async def keep_responsive(self) -> None:
        """Replaces a fork server that has ended or stopped answering. Running jobs go on."""
        while True:
            await asyncio.sleep(_PING_INTERVAL_SECONDS)
            self._close_unneeded()
            # A dedicated one that has been closed waits for its next job.
            for each in (self._shared, *self._dedicated.values()):
                try:
                    if each is self._shared or each.is_ready:
                        await each.ping()
                except (Error, OSError) as error:
                    logger.warning("the fork server is being replaced: %s", error)

    def _close_unneeded(self) -> None:
        """Ends the dedicated fork servers that are idle, or whose compiler has been removed.

        The files of an evicted compiler take up the disk for as long as they are loaded.
        """
        for fingerprint, each in [*self._dedicated.items()]:
            is_idle = time.monotonic() - each.used_at > _IDLE_SECONDS
            is_removed = not os.path.exists(each.only_for["toolkit"].program)
            if (is_idle or is_removed) and not each.is_in_use:
                self._dedicated.pop(fingerprint).close()

    def close(self) -> None:
        for each in (self._shared, *self._dedicated.values()):
            each.close()

    async def run(
        self, setup: Json, job: Json, progress: Progress | None = None
    ) -> tuple[Json, bytes]:
        """Runs one stage in a fresh child. Cancelling this ends the child. Raises Failure.

        `setup` names the stage and its compiler.
        """
        try:
            return await self._fork_server_for(setup).run(setup, job, progress)
        except Error as error:
            raise Failure("unavailable", str(error)) from None

    def _fork_server_for(self, setup: Json) -> ForkServerProcess:
        if not COMPILERS[setup["stage"]].is_slow_to_prepare:
            return self._shared
        if (fingerprint := setup["fingerprint"]) not in self._dedicated:
            dedicated = ForkServerProcess(self._limits, setup, self._shared.missing_confinement)
            self._dedicated[fingerprint] = dedicated
        return self._dedicated[fingerprint]
