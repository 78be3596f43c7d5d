"""Start a worker, which compiles kernels for the servers that use the same Redis."""

import argparse

from cukiln._cli.arguments import needing_extra
from cukiln._cli.logs import log_to_stderr
from cukiln._cli.settings import add_settings, service_settings
from cukiln_core.errors import ConfigurationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "worker")


def execute(arguments: argparse.Namespace) -> int:
    import asyncio

    with needing_extra("worker"):
        from cukiln_worker.job_loop import run_worker
    if not (arguments.redis_cache_url and arguments.redis_queue_url):
        raise ConfigurationError(
            "a worker needs --redis-cache-url and --redis-queue-url; "
            "`cukiln serve --workers 0` prints those of its embedded Redis"
        )
    log_to_stderr()
    asyncio.run(run_worker(service_settings(arguments)))
    return 0
