"""Real worker processes with any settings, whose assembler a test can hold up."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from cukiln_compilers.tileiras.request import BytecodeRequest
from cukiln_core.jobs import WORKERS_HASH, Heartbeat
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly
from tests.support import warm
from tests.support.assemblers import wrapper
from tests.support.requests import last_line
from tests.support.service import Service, of_the_living, wait_until, with_known_compilers

_PROGRAM = """
import asyncio, json, logging, os, pathlib
from cukiln_worker.job_loop import run_worker
from cukiln_core.jobs import Lease
from cukiln_core.settings import ServiceSettings
logging.basicConfig(level=os.environ.get("LOG_LEVEL", "WARNING"))
settings = json.loads(os.environ["SETTINGS"])
settings["data_dir"] = pathlib.Path(settings["data_dir"])
asyncio.run(run_worker(ServiceSettings(lease=Lease(*settings.pop("lease", ())), **settings)))
"""


class Worker:
    def __init__(self, folder, urls, *, prelude="", launcher=(), variables=None, **settings):
        plain = {
            "data_dir": str(with_known_compilers(folder)),
            "slots": 2,
            "job_seconds": 120,
            "drain_seconds": 0,
            "allow_unconfined": True,
        }
        settings = (
            plain | dict(zip(("redis_cache_url", "redis_queue_url"), urls, strict=True)) | settings
        )
        log, self._log = tempfile.mkstemp(".log", dir=folder)
        self.process = warm.popen(
            [*launcher, sys.executable, "-P", "-c", prelude + _PROGRAM],
            env=os.environ | (variables or {}) | {"SETTINGS": json.dumps(settings)},
            stdout=log,
            stderr=log,
        )
        os.close(log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            print(self.output)

    @property
    def output(self):
        return Path(self._log).read_text()

    def heartbeat(self, queue):
        assert self.process.poll() is None, self.output
        for name, said in queue.hgetall(WORKERS_HASH).items():
            if name.endswith(b"-%d" % self.process.pid):
                return Heartbeat.from_bytes(said.partition(b" ")[2])
        return None

    def assemblers(self):
        def if_assembler(child):
            # Not a probe's ptxas, nor a copy that the wrapper has forked.
            words, parent = child.cmdline(), psutil.Process(child.ppid())
            return {"--gpu-name", "--opt-level"} <= {*words} and words != parent.cmdline() and child

        family = psutil.Process(self.process.pid).children(recursive=True)
        return [*filter(None, of_the_living(family, if_assembler))]


@contextlib.contextmanager
def open_farm(folder, lease):
    variables = {"_CUKILN_LEASE_SECONDS": str(lease.seconds)}
    with Service(folder / "data", "--workers", "0", **variables) as service:
        farm = Farm(service, folder, lease)
        with farm.queue:
            yield farm


class Farm:
    """A server with no workers of its own. Switches make their assembler misbehave."""

    def __init__(self, service, folder, lease):
        self.service, self.folder, self.lease = service, folder, lease
        # A confined assembler cannot read our files, but it can see that they exist.
        self.assembler = wrapper(
            folder / "tileiras",
            f"""
            while [ -e '{folder}/hold' ] && grep -q held "$1"; do sleep 0.1; done
            if grep -q kernel "$1"; then
                [ -e '{folder}/under' ] && {{ "$real" "$@"; exec truncate -s 33554432 "$3"; }}
                [ -e '{folder}/over' ] && {{ "$real" "$@"; exec truncate -s 33554433 "$3"; }}
                [ -e '{folder}/foreign' ] && exec "$real" "$1" -o "$3" --gpu-name sm_120
            fi""",
        )
        self.queue = service.redis("queue")
        with service.redis("cache") as cache:
            paths = [each.get_connection_kwargs()["path"] for each in (cache, self.queue)]
        self.urls = [f"unix://{path}" for path in paths]

    def worker(self, variables=None, **settings):
        variables = {"CUTILE_TILEIRAS_PATH": self.assembler} | (variables or {})
        return Worker(self.folder, self.urls, variables=variables, lease=self.lease, **settings)

    def await_worker(self, worker):
        """Gives the server's view of it."""
        name = wait_until(lambda: worker.heartbeat(self.queue), 120).name
        [view] = wait_until(
            lambda: [w for w in self.service.stats()["workers"] if w["name"] == name]
        )
        self.identity = view["toolchain"]["assembler"]
        return view

    @contextlib.contextmanager
    def switch(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def request(self, bytecode, target="sm_90", memcheck=False):
        assembly = Assembly(self.identity, target, Optimized(3, False), memcheck)
        return BytecodeRequest(assembly, bytecode, "kernel")

    def post(self, request):
        path = f"/v1/compile/{request.route}"
        return last_line(self.service.http.post(path, json=request.to_json()))
