"""Run a worker that takes jobs from a server's queue."""

import argparse

from cukiln._cli import settings
from cukiln._cli.arguments import log_to_stderr, needing_extra
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_number(parser, "--slots", 1, 1024, settings.CORES, "assembler runs at once")
    settings.add_worker_settings(parser)


def execute(arguments: argparse.Namespace) -> int:
    import asyncio

    with needing_extra("worker"):
        from cukiln_worker.job_loop import WorkerSettings, run_worker
    if not (arguments.redis_cache_url and arguments.redis_queue_url):
        raise ConfigurationError(
            "a worker needs --redis-cache-url and --redis-queue-url; "
            "`cukiln serve --workers 0` prints those of its embedded Redis"
        )
    settings.hide_secrets_from_children()
    log_to_stderr()
    worker = WorkerSettings(
        cache_url=arguments.redis_cache_url,
        queue_url=arguments.redis_queue_url,
        slots=arguments.slots,
        job_seconds=arguments.job_seconds,
        job_memory_bytes=arguments.job_memory_mb * MIB,
    )
    asyncio.run(run_worker(worker))
    return 0
