"""Installs the compilers that clients have asked for, one at a time."""

import asyncio
import contextlib
import json
import logging
import re
import threading

from redis.asyncio import Redis
from redis.exceptions import RedisError

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.processes import Cancelled
from cukiln_core.jobs import INSTALLS_HASH, UNREADABLE, VERSION_PATTERN, Install
from cukiln_core.limits import MIB
from cukiln_core.settings import ServiceSettings
from cukiln_core.wheel_tags import own_tag, suits
from cukiln_worker.toolchains.download import download, downloaded
from cukiln_worker.toolchains.folder import CannotAdd, ToolchainFolder

logger = logging.getLogger("cukiln.worker")

_FAILURE_SECONDS = 3600  # until the same install may be tried again


class Installer:
    def __init__(self, settings: ServiceSettings, queue: Redis) -> None:
        self._folder = ToolchainFolder(settings.toolchain_dir)
        self._max_bytes = settings.toolchain_mb * MIB
        self._queue = queue
        self._identities: dict[tuple[str, ...], str] = {}  # that each list of packages gave
        self._is_stopping = threading.Event()

    async def install_next(self) -> Install | None:
        """Gives the one that is now in the folder. It stays asked for until `finish` is called."""
        with contextlib.suppress(RedisError):
            for name, sent in (await self._queue.hgetall(INSTALLS_HASH)).items():
                try:
                    wanted = Install(*json.loads(sent))
                    requirements = _requirements(wanted)
                    if not suits(wanted.wheel_tags, own_tag()):
                        continue  # it is for a worker with another Python or CPU
                except (AttributeError, *UNREADABLE):
                    await self._queue.hdel(INSTALLS_HASH, name)
                    continue
                try:
                    await asyncio.to_thread(self._install, wanted, requirements)
                    return wanted
                except (CannotAdd, OSError) as error:
                    await self.finish(wanted, getattr(error, "strerror", None) or str(error))
        return None

    async def finish(self, wanted: Install, failure: str | None) -> None:
        with contextlib.suppress(RedisError):
            if failure:
                logger.warning("%s was not installed: %s", wanted.packages, failure)
                await self._queue.set(wanted.failure_name, failure, ex=_FAILURE_SECONDS)
            await self._queue.hdel(INSTALLS_HASH, wanted.name)

    def close(self) -> None:
        self._is_stopping.set()

    def _install(self, wanted: Install, requirements: tuple[str, ...]) -> None:
        mismatch = CannotAdd("the published files are not the same as the client's")
        if self._identities.get((wanted.stage, *requirements), wanted.identity) != wanted.identity:
            raise mismatch
        with self._folder.staging() as staging, contextlib.suppress(Cancelled):
            if any(
                each.identity == wanted.identity and each.is_whole() for each in self._folder.all()
            ):
                return
            logger.warning("installing %s for a client", " ".join(requirements))
            compiler = COMPILERS[wanted.stage]
            root = download(requirements, staging, self._is_stopping.is_set) / compiler.wheel_root
            toolkit = compiler.find_in(str(root))
            identity = self._identities[wanted.stage, *requirements] = (
                toolkit.identity() if toolkit else ""
            )
            if identity != wanted.identity:
                raise mismatch
            self._folder.add(staging, wanted.stage, root, downloaded(staging), self._max_bytes)


def _requirements(wanted: Install) -> tuple[str, ...]:
    """Gives pip's requirements.

    Raises ValueError unless they are the compiler's own packages. The server has checked these too,
    but whoever can write to the queue is not trusted here.
    """
    allowed, packages = COMPILERS[wanted.stage].packages, sorted(wanted.packages.items())
    if not packages or not all(
        n in allowed and re.fullmatch(VERSION_PATTERN, v) for n, v in packages
    ):
        raise ValueError("not a compiler's own packages")
    return tuple(f"{name}=={version}" for name, version in packages)
