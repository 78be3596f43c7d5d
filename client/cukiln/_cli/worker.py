"""Run a worker that takes jobs from a server's queue."""

import argparse
import os

from cukiln._cli.arguments import add_job_limits, log_to_stderr, needing_extra, whole_number
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MIB

CACHE_URL_VARIABLE = "CUKILN_REDIS_CACHE_URL"
QUEUE_URL_VARIABLE = "CUKILN_REDIS_QUEUE_URL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--redis-cache-url",
        default=os.environ.get(CACHE_URL_VARIABLE),
        metavar="URL",
        help=f"the Redis that holds entries (default: ${CACHE_URL_VARIABLE})",
    )
    parser.add_argument(
        "--redis-queue-url",
        default=os.environ.get(QUEUE_URL_VARIABLE),
        metavar="URL",
        help=f"the Redis that holds jobs (default: ${QUEUE_URL_VARIABLE})",
    )
    parser.add_argument(
        "--slots",
        type=whole_number(1, 1024),
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="assembler runs at once (default: one for each core)",
    )
    add_job_limits(parser)


def execute(arguments: argparse.Namespace) -> int:
    import asyncio

    with needing_extra("worker"):
        from cukiln_worker.job_loop import WorkerSettings, run_worker
    urls = arguments.redis_cache_url, arguments.redis_queue_url
    if not all(url and url.startswith(("redis://", "rediss://", "unix://")) for url in urls):
        raise ConfigurationError(
            "a worker needs --redis-cache-url and --redis-queue-url, each a redis://, rediss:// "
            "or unix:// URL; `cukiln serve --workers 0` prints them"
        )
    log_to_stderr()
    memory = arguments.job_memory_mb * MIB
    asyncio.run(run_worker(WorkerSettings(*urls, arguments.slots, arguments.job_seconds, memory)))
    return 0
