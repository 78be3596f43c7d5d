"""A real `cukiln serve`, and ways to look inside it."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import redis

from cukiln_core.jobs import entry_name
from tests.support import warm

CUKILN = [sys.executable, "-P", "-m", "cukiln"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def of_the_living(processes, act):
    """`act` on each process that is still there: a worker's children come and go by themselves."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(act(process))
    return found


@functools.cache
def _inspections():
    folder = tempfile.mkdtemp(prefix="cukiln-inspections-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def with_known_compilers(data_dir):
    """Lets a worker in this folder take what earlier ones have read from NVRTC's files."""
    with contextlib.suppress(FileExistsError):
        (data_dir / "inspections").symlink_to(_inspections())
    return data_dir


class Service:
    def __init__(self, folder, *flags, launcher=(), cukiln=CUKILN, **variables):
        self.data_dir = Path(folder)
        self.data_dir.mkdir(exist_ok=True)
        with_known_compilers(self.data_dir)
        self._command = [*launcher, *cukiln, "serve", "--data-dir", str(folder), *flags]
        self._environment = os.environ | variables
        self._log = self.data_dir / "serve.log"
        self.port = 0
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = warm.popen(
                [*self._command, "--port", str(self.port)],
                env=self._environment,
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: "Ctrl-C" in self.output or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.output
        self.url, self.port = re.search(r"at (https?://\S+:(\d+))", self.output).groups()
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def stop(self, how=signal.SIGINT):
        self.http.close()
        self.process.send_signal(how)
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def output(self):
        return self._log.read_text()

    def stats(self):
        return self.http.get("/v1/stats").raise_for_status().json()

    def runs(self):
        stats = self.stats()
        return stats["frontend_runs"], stats["assembler_runs"]

    @contextlib.contextmanager
    def expect_runs(self, frontend, assembler):
        before = self.runs()
        yield
        expected = before[0] + frontend, before[1] + assembler
        # A worker stores its entry first, so an answer can overtake the news of the run.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: sum(self.runs()) >= sum(expected), 5)
        assert self.runs() == expected

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def running(self, program):
        commands = of_the_living(self.descendants(), lambda child: (child, child.cmdline()))
        return [child for child, words in commands if any(w.endswith(program) for w in words)]

    def redis_process(self, which):
        return next(
            child
            for child in psutil.Process(self.process.pid).children()
            if f"{which}.sock" in " ".join(child.cmdline()) and "-m" not in child.cmdline()
        )

    def redis(self, which="cache"):
        title = " ".join(self.redis_process(which).cmdline())
        return redis.Redis(unix_socket_path=re.search(r"/\S+\.sock", title)[0])

    def stored_cubins(self):
        with self.redis() as cache:
            return [name for name in cache.keys() if cache.getrange(name, 5, 5) == b"O"]  # noqa: SIM118

    def stored_file(self, key):
        """Gives the entry's file in the durable store, once the server has written it."""
        wait_until(lambda: self.sql("SELECT key FROM stored_entries WHERE key = ?", key))
        return self.data_dir / "store/entries" / key[:2] / key

    def evict(self, *keys):
        """Takes entries out of every tier. Only a purge reaches one that is in memory."""
        for key in keys:
            if (self.data_dir / "store").exists():
                self.stored_file(key).unlink(missing_ok=True)
            with self.redis() as cache:
                cache.delete(entry_name(key))
            if self.http.get(f"/v1/entries/{key}").status_code == 200:
                self.http.post("/v1/purges", json={"key": key}).raise_for_status()

    def wait_until_clients_are_told_of_purges(self):
        """Any change of the epoch will not do, since an earlier test's purge may still be due."""
        [(last,)] = self.sql("SELECT epoch FROM purges ORDER BY number DESC LIMIT 1") or [("",)]
        wait_until(lambda: self.http.get("/v1/toolchains").json()["purge_epoch"] == last)

    def sql(self, query, *parameters):
        self.stats()  # flushes the write buffer
        with contextlib.closing(sqlite3.connect(self.data_dir / "cukiln.sqlite")) as database:
            return database.execute(query, parameters).fetchall()
