"""Says what is wrong with the farm, and what an operator can run to find out more."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.settings import ServiceSettings
from cukiln_server.stats.health import Health

_LOSSES = {
    "queue_redis": "The queue's Redis does not answer. Hits go on, and misses compile locally.",
    "cache_redis": "The cache's Redis does not answer. Hits come from memory and any store.",
    "sql": "The database is failing. Hits and compiles go on, and figures are not updated.",
    "store": "The durable store is failing. Redis serves alone.",
}


class Problem(NamedTuple):
    text: str
    command: str = ""  # to run on the server's machine, with the server's variables
    is_fault: bool = True


def problems(health: Health, settings: ServiceSettings, needs_no_worker: bool) -> Iterator[Problem]:
    for part, loss in _LOSSES.items():
        if not health.is_up.get(part, True):
            yield Problem(loss, _probe_of(part, settings))
    if not health.queue:  # so nothing is known of the workers
        return
    for name in health.mismatched_workers:
        yield Problem(f"The worker {name} {WORKER_MISMATCH}.")
    if not health.workers and needs_no_worker:
        text = "No worker is alive, so only what clients upload is shared."
        yield Problem(text, _worker_command(settings), is_fault=False)
    elif not health.workers:
        yield Problem("No worker is alive, so misses compile locally.", _worker_command(settings))
    elif not any(worker.is_ready for worker in health.workers):
        yield Problem("No worker can start a job. Their logs say why.")
    for packages in health.queue.installs:
        yield Problem(f"A toolchain is being installed: {packages}", is_fault=False)


def _probe_of(part: str, settings: ServiceSettings) -> str:
    if part == "sql" and settings.database_url:
        return f"psql {_without_options('CUKILN_DATABASE_URL')} -c 'SELECT 1'"
    if part in ("sql", "store"):
        folder = str(settings.data_dir if part == "sql" else settings.durable_store)
        return "" if "://" in folder else f"df -h {shlex.quote(folder)}"
    role = part.removesuffix("_redis")
    if _is_embedded(url := getattr(settings, f"redis_{role}_url")):
        return f"tail {shlex.quote(str(settings.data_dir / f'{role}.log'))}"
    authorities = parse_qs(urlsplit(url).query).get("ssl_ca_certs", [])
    trust = "".join(f" --cacert {shlex.quote(path)}" for path in authorities)
    return f"redis-cli -u {_without_options(f'CUKILN_REDIS_{role.upper()}_URL')}{trust} ping"


def _without_options(variable: str) -> str:
    """Gives a shell's word for a variable's URL without its options.

    Those after the `?` are for our own libraries, and the tools would refuse them.
    """
    return f'"${{{variable}%%[?]*}}"'


def _worker_command(settings: ServiceSettings) -> str:
    urls = {"CACHE": str(settings.redis_cache_url), "QUEUE": str(settings.redis_queue_url)}
    given = (
        f"CUKILN_REDIS_{k}_URL={shlex.quote(url)} " for k, url in urls.items() if _is_embedded(url)
    )
    return f"{''.join(given)}cukiln worker"


def _is_embedded(url: str) -> bool:
    """Says whether the URL is that of an embedded Redis. Any other URL may hold a password."""
    return url.startswith("unix:///") and "/sockets-" in url and "?" not in url
