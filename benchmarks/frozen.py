"""What a program loses when one part of the service is frozen."""

import contextlib
import functools
import secrets
import signal
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.bench import Bench, Service, interleaved
from benchmarks.figures import Figure, Target
from benchmarks.start_up import Launches
from examples import EXAMPLES

_PARTS = (
    "the server",
    "the cache's Redis",
    "the queue's Redis",
    "the worker",
    "the fork server",
    "SQL",
)


def measure(bench: Bench) -> Iterator[Figure]:
    def seconds(way: str, **variables: str) -> float:
        unseen = [f"{name}:kernel_{secrets.token_hex(8)}" for name in EXAMPLES]
        return Launches(
            *bench.run("launches", way, *unseen, CUKILN_STRICT="0", **variables)
        ).seconds

    def with_frozen(part: str) -> float:
        data = bench.folder()
        with bench.service(workers=1, data=data) as service:
            bench.run("launches", "cukiln", "transpose", **service.variables)
            with _frozen(part, service, data):
                return seconds("cukiln", **service.variables)

    bench.run("launches", "stock", "transpose")  # writes Python's bytecode
    for part in _PARTS:
        sides = interleaved(
            bench.rounds, functools.partial(with_frozen, part), lambda: seconds("stock")
        )
        yield Figure(f"Ten kernels cold, {part} frozen", "s", Target("more", most=15), *sides)


@contextlib.contextmanager
def _frozen(part: str, service: Service, data: str) -> Iterator[None]:
    if part == "SQL":  # SQLite has no process, so another holds its lock
        with contextlib.closing(sqlite3.connect(Path(data, "cukiln.sqlite"))) as database:
            database.execute("BEGIN EXCLUSIVE")
            yield
        return
    process = _process_of(part, service)
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # a worker replaces its fork server
            process.send_signal(signal.SIGCONT)


def _process_of(part: str, service: Service) -> psutil.Process:
    server, worker = psutil.Process(service.pid), psutil.Process(service.worker_pid)
    if part in ("the server", "the worker"):
        return server if part == "the server" else worker
    marks = {"the cache's Redis": "cache.sock", "the queue's Redis": "queue.sock"}
    mark = marks.get(part, "fork_server")
    children = (*server.children(), *worker.children())
    return next(child for child in children if mark in " ".join(child.cmdline()))
