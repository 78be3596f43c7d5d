"""Run the API, with workers, Redis and SQLite on this machine unless told of others."""

import argparse
import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from cukiln._cli import settings
from cukiln._cli.arguments import log_to_stderr, needing_extra
from cukiln._cli.settings import add_number, add_setting, variable_of
from cukiln._settings import DEFAULT_PORT
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting(parser, "--host", str, "127.0.0.1", "HOST", "beyond loopback it needs tokens")
    add_number(parser, "--port", 0, 65535, DEFAULT_PORT, "0 picks a free one")
    add_number(parser, "--workers", 0, 1024, settings.CORES, "assembler runs at once; 0 for none")
    settings.add_record_settings(parser)
    add_number(parser, "--retention-days", 0, 36500, 0, "how long SQL keeps records; 0 for ever")
    add_number(parser, "--cache-mb", 1, 1 << 24, 1024, "memory for the embedded Redis's entries")
    add_number(parser, "--memory-mb", 0, 1 << 24, 128, "memory for recent answers in this process")
    add_number(parser, "--queue-limit", 1, 100_000, 256, "different kernels in hand at once")
    settings.add_switch(parser, "--require-tokens", "also on loopback, as behind a proxy")
    add_setting(parser, "--tls-cert", settings.path, None, "FILE", "serve HTTPS with this chain")
    add_setting(parser, "--tls-key", settings.path, None, "FILE", "its key, if in another file")
    settings.add_worker_settings(parser)


def execute(arguments: argparse.Namespace) -> int:
    with needing_extra("server"):
        from cukiln_server.service import Service
        from cukiln_server.settings import ServiceSettings
    if arguments.workers:
        with needing_extra("all"):
            import cukiln_worker.job_loop  # noqa: F401
    cache_url, queue_url = arguments.redis_cache_url, arguments.redis_queue_url
    if bool(cache_url) != bool(queue_url):
        raise ConfigurationError("give both --redis-cache-url and --redis-queue-url, or neither")
    if arguments.tls_key and not arguments.tls_cert:
        raise ConfigurationError("--tls-key needs --tls-cert")
    settings.hide_secrets_from_children()
    log_to_stderr()
    chosen = ServiceSettings(
        host=arguments.host,
        port=arguments.port,
        data_dir=arguments.data_dir,
        database_url=arguments.database_url,
        redis_urls=cache_url and (cache_url, queue_url),
        cache_bytes=arguments.cache_mb * MIB,
        memory_bytes=arguments.memory_mb * MIB,
        retention_days=arguments.retention_days,
        queue_limit=arguments.queue_limit,
        require_tokens=arguments.require_tokens,
        tls_cert=arguments.tls_cert,
        tls_key=arguments.tls_key,
        drain_seconds=arguments.drain_seconds,
    )
    with Service(chosen) as service:
        redis = {
            variable_of("--redis-cache-url"): service.cache_url,
            variable_of("--redis-queue-url"): service.queue_url,
        }
        if arguments.workers:
            is_private = not (service.requires_tokens or cache_url)
            service.supervise("worker", _worker_command(arguments, is_private), redis)
        service.run(
            needs_worker=bool(arguments.workers),
            on_ready=lambda: _greet(service.url, arguments, redis),
        )
    return 0


def _worker_command(arguments: argparse.Namespace, is_private: bool) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "cukiln", "worker", f"--slots={arguments.workers}"),
        *(f"--job-seconds={arguments.job_seconds}", f"--job-memory-mb={arguments.job_memory_mb}"),
        f"--allow-unconfined={is_private or arguments.allow_unconfined}",
        "--drain-seconds=0",  # it is stopped only once the server has drained
    ]


def _greet(url: str, arguments: argparse.Namespace, redis: dict[str, str]) -> None:
    cukiln = os.environ.get("_CUKILN_COMMAND", "cukiln")
    client = cukiln if url == f"http://127.0.0.1:{DEFAULT_PORT}" else f"CUKILN_URL={url} {cukiln}"
    has_examples = Path("examples/__main__.py").exists() and find_spec("numpy")
    program = "-m examples" if has_examples else "your_program.py"
    data = "Postgres" if arguments.database_url else arguments.data_dir
    lines = [f"cuKiln is serving at {url} (workers: {arguments.workers}, data: {data})", ""]
    if not (arguments.workers or arguments.redis_cache_url):  # others' URLs may hold passwords
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in redis.items())
        lines += ["Add a worker:", f"  {variables} {cukiln} worker", ""]
    lines += [
        "In another terminal, run this twice to see misses become hits:",
        f"  {client} run -- python {program}",
        "Then open that address in a browser, or see the counts here:",
        f"  {client} stats",
        "",
        "Ctrl-C stops everything.",
    ]
    print("\n".join(lines), flush=True)
