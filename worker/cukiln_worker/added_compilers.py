"""Follows the folder of added compilers, so that a running worker offers what is in it."""

import asyncio
import contextlib
import logging

from redis.asyncio import Redis

from cukiln_core.errors import ConfigurationError
from cukiln_core.settings import ServiceSettings
from cukiln_worker.capabilities import Capabilities
from cukiln_worker.toolchains.folder import ToolchainFolder
from cukiln_worker.toolchains.on_demand import Installer

logger = logging.getLogger("cukiln.worker")


class AddedCompilers:
    def __init__(self, settings: ServiceSettings, own: Capabilities, queue: Redis) -> None:
        self._settings, self._own, self._queue = settings, own, queue
        self._folder = ToolchainFolder(settings.toolchain_dir)
        self.offered: dict[str, Capabilities] = {}  # by identity
        self._problems: dict[str, str] = {}  # of those that are not offered

    async def refresh(self) -> None:
        with contextlib.suppress(OSError):
            present = {added.identity: added for added in self._folder.all()}
            self.offered = {
                k: v for k, v in self.offered.items() if k in present and not v.are_stale()
            }
            self._problems = {k: v for k, v in self._problems.items() if k in present}
            for identity in present.keys() - self.offered.keys() - self._problems.keys():
                try:
                    self.offered[identity] = await self._own.found_in(str(present[identity].root))
                except ConfigurationError as error:
                    logger.warning("an added compiler cannot be offered: %s", error)
                    self._problems[identity] = str(error)
            for identity, capabilities in self.offered.items():
                if capabilities.take_use():
                    present[identity].mark_used()

    async def keep_following(self) -> None:
        with contextlib.closing(Installer(self._settings, self._queue)) as installer:
            while True:
                await asyncio.sleep(self._settings.lease.heartbeat_seconds)
                installed = self._settings.install_toolchains and await installer.install_next()
                await self.refresh()
                if installed:
                    # A client that asked again before the next heartbeat would start it anew.
                    await asyncio.sleep(2 * self._settings.lease.heartbeat_seconds)
                    await installer.finish(installed, self._problems.get(installed.identity))
