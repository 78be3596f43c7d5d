"""Every way out of a server or a worker ends within a bound, whatever is stuck."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.service import CUKILN, Service, is_gone, wait_until
from tests.worker.workers import Worker

SOONER = "import cukiln_core.deadline\ncukiln_core.deadline.CLOSING_SECONDS = 2\n"
MAIN = "from cukiln._cli.main import main\nmain()\n"
# As redis-py does, when a cancellation meets the end of a send.
SWALLOWS_A_CANCELLATION = """
import asyncio, contextlib
from cukiln_server.scheduler.worker_registry import WorkerRegistry
keep_refreshing = WorkerRegistry.keep_refreshing
async def twice(registry):
    with contextlib.suppress(asyncio.CancelledError):
        await keep_refreshing(registry)
    await keep_refreshing(registry)
WorkerRegistry.keep_refreshing = twice
"""
# As a frozen database does to a thread, or a log that nobody reads does to the loop.
STUCK = """
import os, threading
def stuck(*_):
    os.write(2, b"stuck\\n")
    threading.Event().wait()
"""


def test_a_server_whose_greeting_cannot_be_written_ends(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", SWALLOWS_A_CANCELLATION + MAIN, "serve", "--workers=0"]
    flags = "--port=0", f"--data-dir={tmp_path}"
    with open(writing, "w") as closed:
        ran = subprocess.run([*command, *flags], stdout=closed, stderr=subprocess.PIPE, timeout=60)
    assert (ran.returncode, ran.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize(
    "where",
    [
        "import cukiln_server.db.toolchains as it; it.read_toolchains = stuck",
        "import cukiln_server.db.write_buffer as it; it.forget_details = stuck",
        "import io, sys; sys.stdout = type('Unread', (io.StringIO,), {'write': stuck})()",
    ],
    ids=["SQL at the start", "SQL later", "the loop"],
)
def test_a_server_that_is_stuck_stops_with_all_its_parts(tmp_path, where):
    command = [sys.executable, "-c", f"{SOONER}{STUCK}{where}\n{MAIN}", "serve", "--port=0"]
    flags = "--workers=0", "--drain-seconds=1", f"--data-dir={tmp_path}"
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr.readline() == "stuck\n"
            parts = psutil.Process(server.pid).children()
            server.terminate()
            server.wait(20)
        finally:
            server.kill()
        wait_until(lambda: all(map(is_gone, parts)))
        assert "without waiting any longer" in server.stderr.read() and len(parts) == 2


def test_a_server_stops_though_both_its_redis_instances_are_frozen(tmp_path):
    service = Service(tmp_path, "--workers=0")
    frozen = [service.redis_process(which) for which in ("cache", "queue")]
    for process in frozen:
        process.suspend()
    assert service.stop(signal.SIGTERM) == 0
    assert all(map(is_gone, frozen))


@pytest.mark.parametrize("where", ["_inspect", "_builders"], ids=["a thread", "the loop"])
def test_a_worker_that_is_stuck_stops(tmp_path, redis_url, where):
    prelude = f"{SOONER}{STUCK}import cukiln_worker.capabilities as it; it.{where} = stuck\n"
    with Worker(tmp_path, [redis_url] * 2, prelude=prelude) as worker:
        wait_until(lambda: "stuck" in worker.output)
        worker.process.terminate()
        assert worker.process.wait(20) == 0


def test_a_command_that_was_started_with_no_standard_output_ends_well(tmp_path):
    command = [*CUKILN, "toolchain", "list", f"--data-dir={tmp_path}"]
    ran = subprocess.run(["sh", "-c", 'exec "$@" >&-', "sh", *command], capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"")
