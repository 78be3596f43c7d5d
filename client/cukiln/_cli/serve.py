"""Start a server. By default it runs its own worker, Redis and SQLite on this machine."""

import argparse
import glob
import os
import re
import shlex
import socket
import stat
import sys
from importlib.util import find_spec
from pathlib import Path

from cukiln._cli.arguments import needing_extra
from cukiln._cli.logs import log_to_stderr
from cukiln._cli.settings import add_settings, service_settings, variable_of
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import DEFAULT_PORT
from cukiln_core.private_files import OTHERS, make_private
from cukiln_core.settings import ServiceSettings

# What holds source or entries. The data folder itself may be one that others use too.
_DATA_FILES = ("cukiln.sqlite*", "entries.rdb", "entries.unreadable", "store", "lock")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "serve")


def execute(arguments: argparse.Namespace) -> int:
    with needing_extra("server"):
        from cukiln_server.runtime.service import Service
    settings = service_settings(arguments)
    if settings.workers:
        with needing_extra("all"):
            import cukiln_worker.job_loop  # noqa: F401
    if bool(settings.redis_cache_url) != bool(settings.redis_queue_url):
        raise ConfigurationError("give both --redis-cache-url and --redis-queue-url, or neither")
    if settings.tls_key and not settings.tls_cert:
        raise ConfigurationError("--tls-key needs --tls-cert")
    log_to_stderr()
    _keep_files_private(settings)
    with Service(settings) as service:
        redis = {
            variable_of("redis_cache_url"): service.cache_url,
            variable_of("redis_queue_url"): service.queue_url,
        }
        if settings.workers:
            service.supervise("worker", _worker_command(arguments, service.requires_tokens), redis)
        service.run(on_ready=lambda: _greet(service.url, service.requires_tokens, arguments, redis))
    return 0


def _keep_files_private(settings: ServiceSettings) -> None:
    """Keeps from other users the files of earlier runs, and all that we and our children make."""
    given = os.umask(OTHERS)
    if settings.database_url and settings.redis_cache_url:
        # A farm's servers may run as several users of one group, and share a store's folder.
        os.umask(given | stat.S_IRWXO)
        return
    for pattern in _DATA_FILES:
        for path in glob.glob(pattern, root_dir=settings.data_dir):
            make_private(settings.data_dir / path)


def _worker_command(arguments: argparse.Namespace, requires_tokens: bool) -> list[str]:
    is_private = not (requires_tokens or arguments.redis_cache_url)
    installs = arguments.install_toolchains
    return [
        *(sys.executable, "-P", "-m", "cukiln", "worker", f"--slots={arguments.workers}"),
        *(f"--job-seconds={arguments.job_seconds}", f"--job-memory-mb={arguments.job_memory_mb}"),
        f"--allow-unconfined={is_private or arguments.allow_unconfined}",
        f"--install-toolchains={not requires_tokens if installs is None else installs}",
        *(f"--data-dir={arguments.data_dir}", f"--toolchain-mb={arguments.toolchain_mb}"),
        "--drain-seconds=0",  # it is stopped only once the server has drained
    ]


def _greet(
    url: str, requires_tokens: bool, arguments: argparse.Namespace, redis: dict[str, str]
) -> None:
    # No other machine could reach the address that stands for all of this one's.
    url = re.sub(r"//(0\.0\.0\.0|\[::\]):", f"//{socket.gethostname()}:", url)
    cukiln = os.environ.get("_CUKILN_COMMAND", "cukiln")
    client = cukiln if url == f"http://127.0.0.1:{DEFAULT_PORT}" else f"CUKILN_URL={url} {cukiln}"
    if requires_tokens:
        client = f"CUKILN_TOKEN=YOUR_TOKEN {client}"
    has_examples = Path("examples/__main__.py").exists() and find_spec("numpy")
    program = "-m examples" if has_examples else "your_program.py"
    data = "Postgres" if arguments.database_url else arguments.data_dir
    lines = [f"cuKiln is serving at {url} (workers: {arguments.workers}, data: {data})", ""]
    if not (arguments.workers or arguments.redis_cache_url):  # others' URLs may hold passwords
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in redis.items())
        lines += [
            "Clients that may upload share what they compile. To add a worker:",
            f"  {variables} {cukiln} worker",
            "",
        ]
    lines += [
        "In another terminal, run this twice to see misses become hits:",
        f"  {client} run -- python {program}",
        "Then open that address in a browser, or see the counts here:",
        f"  {client} stats",
        "",
        "Ctrl-C stops everything.",
    ]
    print("\n".join(lines), flush=True)
