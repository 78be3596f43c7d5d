"""`cukiln serve`: starts the parts in order, keeps them running, and stops them in reverse."""

import asyncio
import contextlib
import fcntl
import gc
import logging
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import uvloop

from cukiln_core.deadline import CLOSING_SECONDS, end_within, lift_deadline
from cukiln_core.errors import ConfigurationError, Error
from cukiln_core.limits import MIB
from cukiln_core.settings import ServiceSettings
from cukiln_server.api.components import Components
from cukiln_server.auth.csrf import is_loopback
from cukiln_server.auth.owner import require_known_owners
from cukiln_server.auth.token_cache import TokenCache
from cukiln_server.db.database import Database
from cukiln_server.db.engine import open_engine, require_writable, sqlite_file
from cukiln_server.db.tokens import Tokens
from cukiln_server.runtime import embedded_redis
from cukiln_server.runtime.app import create_app
from cukiln_server.runtime.children import Child
from cukiln_server.runtime.listening import STOP_SECONDS, HttpServer, listen
from cukiln_server.runtime.redis_connections import check_external
from cukiln_server.runtime.wiring import open_components

logger = logging.getLogger("cukiln.server")

_WATCH_SECONDS = 0.1
# While a thread writes the record, a hit waits this long for the interpreter. The default is 5 ms.
_SWITCH_SECONDS = 0.0002
# Long enough for the Redis of a killed service to finish saving.
_LOCK_SECONDS = 10
_STOP_PARTS_SECONDS = 140  # more than the children's own limits together
_LEAST_CACHE_MB = 4  # Redis itself takes about 2


def _interrupt_the_start(*_: object) -> None:
    end_within(CLOSING_SECONDS)
    raise KeyboardInterrupt


class Service:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._children: list[Child] = []

    def __enter__(self) -> Self:
        settings = self._settings
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, _interrupt_the_start)
        with contextlib.ExitStack() as self._exits:  # undone here only if a step fails
            self._listener = self._exits.enter_context(listen(settings))
            self._is_loopback = is_loopback(self._listener.getsockname()[0])
            self.requires_tokens = settings.require_tokens or not self._is_loopback
            if not self.requires_tokens:
                require_known_owners(self._listener)
            self._open_record()
            if settings.redis_cache_url and settings.redis_queue_url:
                self.cache_url, self.queue_url = settings.redis_cache_url, settings.redis_queue_url
                check_external(self.cache_url, self.queue_url)
            else:
                self.cache_url, self.queue_url = self._embed_redis()
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, signal.SIG_IGN)  # a second Ctrl-C must not cost the saved cache
        lift_deadline()  # the cache's save may take longer
        end_within(_STOP_PARTS_SECONDS, status=1)
        try:
            self._exits.close()
        finally:
            # Python waits at exit for every thread, and one may be stuck in SQL.
            end_within(CLOSING_SECONDS, status=1 if error else 0)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        scheme = "https" if self._settings.tls_cert else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def supervise(self, name: str, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._adopt(Child(name, command, STOP_SECONDS, variables))

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serves until SIGINT, SIGTERM or SIGHUP."""
        # Each waiting client holds a descriptor, and the usual limit is 1,024.
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvloop.run(self._serve(on_ready))

    def _open_record(self) -> None:
        engine = open_engine(self._settings.database_url or sqlite_file(self._settings.data_dir))
        self._exits.callback(engine.dispose)
        require_writable(engine)
        self._database = Database(engine)
        self._token_cache = TokenCache(Tokens(engine), self.requires_tokens)
        if self._token_cache.locks_everyone_out:
            raise ConfigurationError(
                "beyond loopback, or with --require-tokens, a server needs a token: run `cukiln "
                "token create NAME --role admin` with the same --data-dir or --database-url"
            )

    def _embed_redis(self) -> tuple[str, str]:
        data_dir, max_bytes = (
            self._settings.data_dir,
            max(self._settings.cache_mb, _LEAST_CACHE_MB) * MIB,
        )
        lock = self._lock(data_dir)
        sockets = self._exits.enter_context(embedded_redis.socket_folder(data_dir))
        program = embedded_redis.find_program()
        cache, queue = sockets / "cache.sock", sockets / "queue.sock"
        self._adopt(embedded_redis.start_queue(program, queue, data_dir))
        self._adopt(embedded_redis.start_cache(program, cache, data_dir, max_bytes, lock))
        return f"unix://{cache}", f"unix://{queue}"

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

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        settings, token_cache = self._settings, self._token_cache
        if not (self._is_loopback or settings.tls_cert):
            logger.warning("without --tls-cert, tokens and source cross the network unencrypted")
        redis_urls = self.cache_url, self.queue_url
        async with open_components(
            settings, *redis_urls, self._database, token_cache
        ) as components:
            server = HttpServer(create_app(components, token_cache), settings, self.requires_tokens)
            for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(stop, server.handle_exit)
            serving = asyncio.create_task(server.serve([self._listener]))
            failed = await self._await_ready(server, components)
            if failed:
                server.should_exit = True
            elif not server.should_exit:
                gc.freeze()  # so that no hit waits while the collector walks our libraries
                on_ready()
            while not (await asyncio.wait([serving], timeout=_WATCH_SECONDS))[0]:
                for child in self._children if not server.should_exit else ():
                    child.restart_if_dead()
            serving.result()
        if failed:
            raise Error(f"the {failed.name} could not start; its error is above")

    async def _await_ready(self, server: HttpServer, components: Components) -> Child | None:
        """Returns the child that died on the way, if one did."""
        while not server.should_exit:
            await components.registry.refresh()
            if server.started and (components.registry.workers or not self._settings.workers):
                break
            for child in self._children:
                if child.exit_code is not None:
                    return child
            await asyncio.sleep(_WATCH_SECONDS)
        return None
