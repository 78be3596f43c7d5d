"""Follows the folder of added compilers, so that a running worker offers what is in it."""

import asyncio
import contextlib
import logging

from redis.asyncio import Redis

from cukiln_core.errors import ConfigurationError
from cukiln_core.settings import ServiceSettings
from cukiln_worker.capabilities import Capabilities
from cukiln_worker.toolchains.folder import Added, ToolchainFolder
from cukiln_worker.toolchains.on_demand import Installer

logger = logging.getLogger("cukiln.worker")


class AddedCompilers:
    def __init__(self, settings: ServiceSettings, own: Capabilities, queue: Redis) -> None:
        self._settings, self._own, self._queue = settings, own, queue
        self._folder = ToolchainFolder(settings.toolchain_dir)
        self.offered: dict[str, Capabilities] = {}  # by identity
        self._problems: dict[str, str] = {}  # of those that are not offered
        self._fingerprints: dict[str, str] = {}  # of each, when it was last examined

    async def refresh(self) -> None:
        present = {added.identity: added for added in self._folder.all()}
        self.offered = {k: v for k, v in self.offered.items() if k in present}
        self._problems = {k: v for k, v in self._problems.items() if k in present}
        for identity, added in present.items():
            with contextlib.suppress(OSError):  # it may just be going, and the others are not
                if await self._needs_examining(added):
                    self.offered.pop(identity, None)
                    await self._examine(added)

    async def _needs_examining(self, added: Added) -> bool:
        if capabilities := self.offered.get(added.identity):
            if capabilities.are_stale():
                return True
            if not capabilities.take_use():
                return False
            with contextlib.suppress(OSError):  # the disk may be read-only
                added.mark_used()
        elif added.identity not in self._problems:
            return True
        return await asyncio.to_thread(added.fingerprint) != self._fingerprints.get(added.identity)

    async def _examine(self, added: Added) -> None:
        """Offers it, or else notes why not."""
        self._problems.pop(identity := added.identity, None)
        try:
            self.offered[identity] = await self._capabilities_of(added)
        except ConfigurationError as error:
            logger.warning("an added compiler cannot be offered: %s", error)
            self._problems[identity] = str(error)
        self._fingerprints[identity] = await asyncio.to_thread(added.fingerprint)

    async def _capabilities_of(self, added: Added) -> Capabilities:
        """Checks and inspects an added compiler. Raises ConfigurationError."""
        if not await asyncio.to_thread(added.is_whole):
            remedy = "add it again with `cukiln toolchain add`"
            if self._settings.install_toolchains:
                remedy = "it will be installed again for the next client that needs it"
            raise ConfigurationError(f"{added.root} ({added.origin}) is damaged; {remedy}")
        with contextlib.suppress(ConfigurationError):
            return await self._own.found_in(str(added.root))
        # Compiled Python is no part of an identity, so damage to it has not been seen.
        await asyncio.to_thread(added.remove_bytecode)
        return await self._own.found_in(str(added.root))

    async def keep_following(self) -> None:
        with contextlib.closing(Installer(self._settings, self._queue)) as installer:
            while True:
                await asyncio.sleep(self._settings.lease.heartbeat_seconds)
                installed = self._settings.install_toolchains and await installer.install_next()
                if installed:  # whatever kept it from being offered may have passed
                    self._problems.pop(installed.identity, None)
                await self.refresh()
                if installed:
                    # A client that asked again before the next heartbeat would start it anew.
                    await asyncio.sleep(2 * self._settings.lease.heartbeat_seconds)
                    await installer.finish(installed, self._problems.get(installed.identity))
