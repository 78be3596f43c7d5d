"""What every benchmark needs: folders, fresh processes, a service, and turns beside a peer."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cukiln._transport.api import Api
from cukiln._transport.http import Http
from cukiln_core.replies import Outcome
from cukiln_server.runtime.embedded_redis import find_program

CORES = len(os.sched_getaffinity(0))
_CUKILN = [sys.executable, "-m", "cukiln"]
_DROPPED = ("CUKILN_", "CUTILE_", "CUDA_TILE_", "PYTHONDONTWRITEBYTECODE")
_START_SECONDS = 120

_Sample = TypeVar("_Sample")


class Service(NamedTuple):
    url: str
    token: str
    pid: int
    redis_url: str
    start_seconds: float
    worker_pid: int = 0

    @property
    def variables(self) -> dict[str, str]:
        return {"CUKILN_URL": self.url, "CUKILN_TOKEN": self.token}

    def ask(self, path: str) -> Any:
        with contextlib.closing(Api(Http(self.url, self.token))) as api:
            return api.call(path, silence=_START_SECONDS)

    @contextlib.contextmanager
    def expecting(self, outcome: Outcome, times: int) -> Iterator[None]:
        """So that a benchmark cannot time another path than it says."""
        before = self.ask("/v1/stats")["outcomes"][outcome]
        yield
        assert (seen := self.ask("/v1/stats")["outcomes"][outcome] - before) == times, seen


class Bench:
    def __init__(
        self, root: Path, rounds: int, plot: Path | None = None, postgres_url: str = ""
    ) -> None:
        self._root = root
        self.rounds = rounds  # of slow work; quick work gets five times as many
        self.plot, self.postgres_url = plot, postgres_url
        self.environment = {
            **{name: text for name, text in os.environ.items() if not name.startswith(_DROPPED)},
            "CUKILN_STRICT": "1",
            "no_proxy": "*",
        }

    def folder(self) -> str:
        return tempfile.mkdtemp(dir=self._root)

    def caches(self) -> dict[str, str]:
        """Both empty."""
        return {"CUDA_TILE_CACHE_DIR": self.folder(), "CUKILN_CACHE_DIR": self.folder()}

    def start(self, program: str, *arguments: str, **variables: str) -> subprocess.Popen[str]:
        return self.start_under([], program, *arguments, **variables)

    def start_under(
        self, command: list[str], program: str, *arguments: str, **variables: str
    ) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*command, sys.executable, "-m", f"benchmarks.programs.{program}", *arguments],
            env=self.environment | self.caches() | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, program: str, *arguments: str, **variables: str) -> Any:
        """With empty caches, unless `variables` names others."""
        return result_of(self.start(program, *arguments, **variables))

    @contextlib.contextmanager
    def service(self, workers: int, *flags: str, data: str | None = None) -> Iterator[Service]:
        """It requires a token, as a farm does."""
        in_folder = f"--data-dir={data or self.folder()}"
        create = [*_CUKILN, "token", "create", "bench", "--role=admin", "--upload", in_folder]
        token = subprocess.check_output(create, env=self.environment, text=True).strip()
        serve = [*_CUKILN, "serve", "--port=0", "--workers=0", "--require-tokens", in_folder]
        with contextlib.ExitStack() as exits:
            started = time.monotonic()
            server = exits.enter_context(running([*serve, *flags], self.environment))
            assert server.stdout
            url = re.findall(r"http://\S+", server.stdout.readline())[0]
            joining = next(line for line in server.stdout if "CUKILN_REDIS" in line)
            redis = dict(word.split("=", 1) for word in shlex.split(joining) if "=" in word)
            seconds = time.monotonic() - started
            service = Service(url, token, server.pid, redis["CUKILN_REDIS_CACHE_URL"], seconds)
            if workers:
                worker = [*_CUKILN, "worker", f"--slots={workers}", "--drain-seconds=0"]
                worker.append(in_folder)
                joined = exits.enter_context(running(worker, self.environment | redis))
                service = service._replace(worker_pid=joined.pid)
                wait_until(lambda: service.ask("/v1/stats")["workers"])
            yield service

    @contextlib.contextmanager
    def redis(self) -> Iterator[str]:
        """Starts one for a peer. Its URL begins with `http`, as `delayed` wants."""
        port = 20_000 + os.getpid() % 10_000
        command = [str(find_program()), "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
        with running(command, self.environment) as store:
            output = store.stdout
            assert output
            wait_until(lambda: "Ready to accept" in output.readline())
            yield f"http://127.0.0.1:{port}"


def result_of(process: subprocess.Popen[str]) -> Any:
    output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return json.loads(output.splitlines()[-1])


@contextlib.contextmanager
def running(command: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not ready after {_START_SECONDS} s")
        time.sleep(0.1)


def interleaved(rounds: int, *takes: Callable[[], _Sample]) -> list[list[_Sample]]:
    """The samples of each. Every other round runs backwards, so that drift favours none."""
    samples: list[list[_Sample]] = [[] for _ in takes]
    for number in range(rounds):
        for take, taken in list(zip(takes, samples, strict=True))[:: -1 if number % 2 else 1]:
            taken.append(take())
    return samples
