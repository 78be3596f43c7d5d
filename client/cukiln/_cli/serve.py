"""Run the whole service on this machine: API, workers, Redis and SQLite."""

import argparse
import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from cukiln._cli.arguments import add_job_limits, log_to_stderr, needing_extra, whole_number
from cukiln._cli.worker import CACHE_URL_VARIABLE, QUEUE_URL_VARIABLE
from cukiln._settings import DEFAULT_PORT
from cukiln_core.limits import MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        default=DEFAULT_PORT,
        help="0 picks a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--data-dir",
        type=Path,
        default=Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "cukiln"),
        metavar="FOLDER",
        help="where the cache and its record are kept (default: %(default)s)",
    )
    parser.add_argument(
        "--workers",
        type=whole_number(0, 1024),
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="assembler runs at once; 0 for a server alone (default: one for each core)",
    )
    parser.add_argument(
        "--cache-mb",
        type=whole_number(1, 1 << 24),
        default=1024,
        metavar="N",
        help="memory for entries in Redis, in MiB (default: %(default)s)",
    )
    add_job_limits(parser)


def execute(arguments: argparse.Namespace) -> int:
    with needing_extra("server"):
        from cukiln_server.service import Service, ServiceSettings
    if arguments.workers:
        with needing_extra("all"):
            import cukiln_worker.job_loop  # noqa: F401
    log_to_stderr()
    settings = ServiceSettings(
        arguments.host, arguments.port, arguments.data_dir.expanduser(), arguments.cache_mb * MIB
    )
    with Service(settings) as service:
        redis = {CACHE_URL_VARIABLE: service.cache_url, QUEUE_URL_VARIABLE: service.queue_url}
        if arguments.workers:
            service.supervise("worker", _worker_command(arguments), redis)
        service.run(
            needs_worker=bool(arguments.workers),
            on_ready=lambda: _greet(service.url, settings.data_dir, arguments.workers, redis),
        )
    return 0


def _worker_command(arguments: argparse.Namespace) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "cukiln", "worker", f"--slots={arguments.workers}"),
        *(f"--job-seconds={arguments.job_seconds}", f"--job-memory-mb={arguments.job_memory_mb}"),
    ]


def _greet(url: str, data_dir: Path, workers: int, redis: dict[str, str]) -> None:
    cukiln = os.environ.get("_CUKILN_COMMAND", "cukiln")
    client = cukiln if url == f"http://127.0.0.1:{DEFAULT_PORT}" else f"CUKILN_URL={url} {cukiln}"
    has_examples = Path("examples/__main__.py").exists() and find_spec("numpy")
    program = "-m examples" if has_examples else "your_program.py"
    lines = [f"cuKiln is serving at {url} (workers: {workers}, data: {data_dir})", ""]
    if not workers:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in redis.items())
        lines += ["Add a worker:", f"  {variables} {cukiln} worker", ""]
    lines += [
        "In another terminal, run this twice to see misses become hits:",
        f"  {client} run -- python {program}",
        "Then see the counts:",
        f"  {client} stats",
        "",
        "Ctrl-C stops everything.",
    ]
    print("\n".join(lines), flush=True)
