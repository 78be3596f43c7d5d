"""The two private Redis instances of `cukiln serve`.

Two, because an instance that evicts entries would also evict queued jobs.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import redis
from redis.asyncio import Redis

from cukiln_core.errors import ConfigurationError, Error
from cukiln_core.limits import MAX_OUTPUT_BYTES
from cukiln_server.runtime.children import Child
from cukiln_store.store import StoreError

_OLDEST_VERSION = 7
_CANNOT_RUN = 126  # the status with which a shell or the loader gives up, or 127
_MAX_FOLDER_BYTES = 75  # a socket's whole path has 107
_PLAIN = re.compile(r"[\w./-]+", re.ASCII)  # since it goes into a URL
_CONDA_PACKAGE = "valkey-server >=8,<10"
# Loading or saving a gigabyte of entries takes seconds.
_LOAD_OR_SAVE_SECONDS = 120
_EXIT_SECONDS = 5  # with nothing to save


def find_program() -> str:
    """Finds a Redis on PATH, or else installs conda-forge's Valkey once for this user."""
    for program in filter(None, map(shutil.which, ("valkey-server", "redis-server"))):
        if _is_usable(program):
            return program
    home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "cukiln").expanduser()
    prefix = home / "valkey"
    program = str(prefix / "bin" / "valkey-server")
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        with open(home / "valkey.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ((prefix / "complete").exists() and _is_usable(program)):
                print(f"Installing Valkey from conda-forge into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix)  # or what is damaged would count as installed
                asyncio.run(_install(prefix))
                (prefix / "complete").touch()
    except Exception as error:
        raise ConfigurationError(
            f"could not install Valkey ({error}); put valkey-server or redis-server on PATH"
        ) from error
    return program


@contextlib.contextmanager
def socket_folder(data_dir: Path) -> Iterator[Path]:
    """Makes a folder for the sockets.

    Call it with the data folder locked. It avoids TMPDIR, which may be removed or be too long.
    """
    for left in data_dir.glob("sockets-*"):  # by a service that was killed
        shutil.rmtree(left, ignore_errors=True)
    fits = len(os.fsencode(data_dir)) <= _MAX_FOLDER_BYTES and _PLAIN.fullmatch(str(data_dir))
    parent = data_dir if fits else "/tmp" if os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="sockets-", dir=parent) as folder:
        yield Path(folder)


def start_cache(program: str, socket: Path, data_dir: Path, max_bytes: int, lock: int) -> Child:
    """Starts the cache's Redis.

    Holds `lock` until its last save is done, so a quick restart waits for that save.
    """
    settings = {
        "dir": str(data_dir),
        "dbfilename": "entries.rdb",
        "save": "60 1",
        "rdbcompression": "no",  # entries are compressed already
        "stop-writes-on-bgsave-error": "no",
        "maxmemory": str(max_bytes),
        "maxmemory-policy": "allkeys-lru",
    }
    log, saved = data_dir / "cache.log", data_dir / "entries.rdb"
    try:
        return _start("the cache's Redis", program, socket, log, settings, lock)
    except Error:
        if not saved.exists():
            raise
    # It is only a cache: a snapshot that this program cannot read must not stop the service.
    print(f"Could not load {saved}; starting with an empty cache", file=sys.stderr)
    saved.replace(saved.with_suffix(".unreadable"))
    return _start("the cache's Redis", program, socket, log, settings, lock)


async def replace_snapshots(cache: Redis, data_dir: Path) -> None:
    """Removes the snapshots, which have purged entries too, and has a new one saved."""
    try:
        while (await cache.info("persistence"))["rdb_bgsave_in_progress"]:
            await asyncio.sleep(0.1)
        for pattern in ("entries.rdb", "entries.unreadable", "temp-[0-9]*.rdb"):
            for file in data_dir.glob(pattern):
                file.unlink(missing_ok=True)
        with contextlib.suppress(redis.ResponseError):  # it has just begun one by itself
            await cache.bgsave()
    except (redis.RedisError, OSError) as error:
        raise StoreError(f"the cache's snapshot cannot be replaced: {error}") from error


def start_queue(program: str, socket: Path, data_dir: Path) -> Child:
    settings = {
        "dir": str(socket.parent),
        "save": "",
        "maxmemory-policy": "noeviction",
        # Finished entries travel to the server as messages.
        "client-output-buffer-limit": f"pubsub {8 * MAX_OUTPUT_BYTES} 0 0",
    }
    return _start("the queue's Redis", program, socket, data_dir / "queue.log", settings)


def _is_usable(program: str) -> bool:
    """Says whether it runs, and is recent.

    One that is slow or names no version is given its chance.
    """
    try:
        ran = subprocess.run([program, "--version"], capture_output=True, timeout=10)
    except subprocess.TimeoutExpired:
        return True
    except OSError:
        return False
    if found := re.search(rb"v=(\d+)", ran.stdout):
        return int(found[1]) >= _OLDEST_VERSION
    return 0 <= ran.returncode < _CANNOT_RUN


async def _install(prefix: Path) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [_CONDA_PACKAGE], virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=False)


def _start(
    name: str, program: str, socket: Path, log: Path, settings: dict[str, str], *keeps_open: int
) -> Child:
    settings = settings | {
        "port": "0",
        "unixsocket": str(socket),
        "unixsocketperm": "700",
        "logfile": str(log),
        "loglevel": "warning",
        "shutdown-on-sigterm": "force",  # even when a full disk fails the last save
    }
    flags = [word for setting, value in settings.items() for word in (f"--{setting}", value)]
    stop_seconds = _LOAD_OR_SAVE_SECONDS if settings["save"] else _EXIT_SECONDS
    try:
        child = Child(name, [program, *flags], stop_seconds, keeps_open=keeps_open)
    except OSError as error:
        raise ConfigurationError(f"cannot run {program}: {error.strerror}") from error
    deadline = time.monotonic() + _LOAD_OR_SAVE_SECONDS
    with redis.Redis.from_url(f"unix://{socket}", socket_timeout=1) as connection:
        while child.exit_code is None and time.monotonic() < deadline:
            with contextlib.suppress(redis.RedisError):
                connection.ping()
                return child
            time.sleep(0.01)
    child.stop()
    raise Error(f"{name} ({program}) did not start; see {log}")
