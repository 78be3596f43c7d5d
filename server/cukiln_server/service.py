"""`cukiln serve`: starts the parts in order, keeps them running, and stops them in reverse."""

import asyncio
import contextlib
import fcntl
import logging
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import uvicorn
import uvloop

from cukiln_core.errors import ConfigurationError, Error
from cukiln_server import embedded_redis
from cukiln_server.app import create_app
from cukiln_server.children import Child
from cukiln_server.database import Database
from cukiln_server.farm import Farm, open_farm
from cukiln_server.forgery import is_loopback

logger = logging.getLogger("cukiln.server")

_WATCH_SECONDS = 0.1
_STOP_SECONDS = 2
# Long enough for the Redis of a killed service to finish saving.
_LOCK_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class ServiceSettings:
    host: str
    port: int
    data_dir: Path
    cache_bytes: int


class Service:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._children: list[Child] = []

    def __enter__(self) -> Self:
        settings = self._settings
        for stop in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.default_int_handler)
        with contextlib.ExitStack() as self._exits:  # undone here only if a step fails
            self._listener = self._exits.enter_context(_listen(settings.host, settings.port))
            data_dir = settings.data_dir.absolute()
            lock = self._lock(data_dir)
            self._database = Database(data_dir / "cukiln.sqlite")
            self._exits.callback(self._database.close)
            # Not in the data folder, whose path may be too long for a socket.
            sockets = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="cukiln-")))
            program = embedded_redis.find_program()
            cache, queue = sockets / "cache.sock", sockets / "queue.sock"
            self._adopt(embedded_redis.start_queue(program, queue, data_dir))
            self._adopt(
                embedded_redis.start_cache(program, cache, data_dir, settings.cache_bytes, lock)
            )
            self.cache_url, self.queue_url = f"unix://{cache}", f"unix://{queue}"
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.SIG_IGN)  # a second Ctrl-C must not cost the saved cache
        self._exits.close()

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def supervise(self, name: str, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._adopt(Child(name, command, _STOP_SECONDS, variables))

    def run(self, needs_worker: bool, on_ready: Callable[[], None]) -> None:
        """Serves until SIGINT, SIGTERM or SIGHUP."""
        uvloop.run(self._serve(needs_worker, on_ready))

    def _adopt(self, child: Child) -> None:
        self._children.append(child)
        self._exits.callback(child.stop)

    def _lock(self, data_dir: Path) -> int:
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._exits.enter_context((data_dir / "lock").open("w"))
        except OSError as error:
            raise ConfigurationError(f"cannot use {data_dir}: {error.strerror}") from error
        for attempt in range(round(_LOCK_SECONDS / _WATCH_SECONDS)):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock.fileno()
            if attempt == 0:
                logger.warning("%s is in use; waiting up to %d s", data_dir, _LOCK_SECONDS)
            time.sleep(_WATCH_SECONDS)
        raise ConfigurationError(f"another `cukiln serve` is using {data_dir}; pass --data-dir")

    async def _serve(self, needs_worker: bool, on_ready: Callable[[], None]) -> None:
        loopback_only = is_loopback(self._listener.getsockname()[0])
        if not loopback_only:
            logger.warning("anyone who can reach %s can run jobs and read entries", self.url)
        async with open_farm(self.cache_url, self.queue_url, self._database) as farm:
            server = uvicorn.Server(
                uvicorn.Config(
                    create_app(farm, loopback_only),
                    http="httptools",
                    lifespan="off",
                    log_config=None,
                    access_log=False,
                    server_header=False,
                    timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                    timeout_graceful_shutdown=_STOP_SECONDS,
                )
            )
            for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(stop, server.handle_exit)
            serving = asyncio.create_task(server.serve([self._listener]))
            failed = await self._await_ready(server, farm, needs_worker)
            if failed:
                server.should_exit = True
            elif not server.should_exit:
                on_ready()
            while not (await asyncio.wait([serving], timeout=_WATCH_SECONDS))[0]:
                for child in self._children if not server.should_exit else ():
                    child.restart_if_dead()
            serving.result()
        if failed:
            raise Error(f"the {failed.name} could not start; its error is above")

    async def _await_ready(
        self, server: uvicorn.Server, farm: Farm, needs_worker: bool
    ) -> Child | None:
        """Returns the child that died on the way, if one did."""
        while not server.should_exit:
            await farm.roster.refresh()
            if server.started and (farm.roster.workers or not needs_worker):
                break
            for child in self._children:
                if child.exit_code is not None:
                    return child
            await asyncio.sleep(_WATCH_SECONDS)
        return None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port"
        ) from error
