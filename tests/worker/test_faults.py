"""A worker goes on when its Redis, or its disk, does not."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import pytest
import redis

from cukiln_compilers.all_compilers import queue_for, queues_of
from cukiln_core.entries import decode_entry
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import HEARTBEAT_SECONDS, MAX_OUTPUT_BYTES, MAX_REQUEST_BYTES
from cukiln_core.requests import key_of
from cukiln_server.runtime.embedded_redis import find_program
from cukiln_worker.queue.connections import connect
from tests.support import warm
from tests.support.network import unused_url
from tests.support.requests import last_line
from tests.support.service import CUKILN, is_gone, wait_until
from tests.worker.workers import Worker

# A small disk that only the worker sees.
OWN_TMPDIR = [
    "unshare",
    "-rm",
    "sh",
    "-c",
    'mount -t tmpfs -o size=80m x "$TMPDIR" && exec "$@"',
    "",
]
CONSUMERS_DIE_ONCE = """
import docket
run_forever, started = docket.Worker.run_forever, set()
async def die_once(self):
    if self.docket.name not in started:
        started.add(self.docket.name)
        raise RuntimeError("a bug")
    await run_forever(self)
docket.Worker.run_forever = die_once
"""


@pytest.fixture(scope="module")
def worker(_farm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with _farm.worker(
        {"TMPDIR": str(folder)}, launcher=OWN_TMPDIR, prelude=CONSUMERS_DIE_ONCE
    ) as worker:
        _farm.await_worker(worker)
        worker.tmpdir = Path(f"/proc/{worker.process.pid}/root{folder}")
        yield worker


def answers(connection):
    with contextlib.suppress(redis.RedisError):
        return connection.ping()
    return False


def is_accepted(farm, request):
    return farm.service.http.post("/v1/compile/bytecode", json=request.to_json()).is_success


def test_a_consumer_that_dies_is_started_again(worker, farm, fresh):
    farm.await_worker(worker)
    assert farm.post(fresh())[0]["outcome"] == "compiled"
    assert "a consumer of assembler jobs failed" in worker.output


def test_it_serves_again_after_either_redis_is_flushed_or_killed(worker, farm, fresh, background):
    farm.await_worker(worker)
    with farm.switch("hold"):
        long_job = background(farm.post, fresh("held"))
        running = wait_until(worker.assemblers)[0]
        for which in ("cache", "queue"):
            with farm.service.redis(which) as connection:
                for fault in ("flush", "kill"):
                    request = fresh()
                    if fault == "flush":
                        connection.flushall()
                    else:
                        (victim := farm.service.redis_process(which)).kill()
                        wait_until(lambda victim=victim: is_gone(victim))
                    wait_until(lambda: answers(connection))
                    back = time.monotonic()
                    wait_until(lambda request=request: is_accepted(farm, request))
                    assert farm.post(request)[0]["outcome"] == "hit", (which, fault)
                    assert time.monotonic() - back < 10, (which, fault)
        assert not is_gone(running)
    assert "outcome" in long_job.result(30)[0]


def test_a_running_job_is_not_started_again_when_the_queue_is_emptied(
    worker, farm, fresh, background
):
    farm.await_worker(worker)
    with farm.switch("hold"):
        waiting = background(farm.post, fresh("held"))
        wait_until(worker.assemblers)
        farm.queue.flushall()
        farm.await_worker(worker)
        time.sleep(2 * HEARTBEAT_SECONDS)  # the longest pause of a server that looks after a job
        assert farm.queue.xlen(f"{queue_for(farm.request(b''))}:stream") == 0
    assert waiting.result(30)[0]["outcome"] == "compiled"


def test_a_full_tmpdir_fails_jobs_until_there_is_room(worker, farm, fresh):
    farm.await_worker(worker)
    request, filler = fresh(), worker.tmpdir / "filler"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(81 << 20))
    assert "No space left" in farm.post(request)[0]["failure"]["log"]
    filler.unlink()
    assert "outcome" in farm.post(request)[0]


def test_the_size_limits_are_exact(worker, farm, fresh):
    farm.await_worker(worker)
    under, over = fresh(), fresh()

    def post(request, size):
        body = json.dumps(request.to_json()).ljust(size)
        headers = {"content-type": "application/json"}
        return farm.service.http.post("/v1/compile/bytecode", content=body, headers=headers)

    assert "limit of 8 MiB" in post(under, MAX_REQUEST_BYTES + 1).json()["detail"]
    with farm.switch("under"):
        assert last_line(post(under, MAX_REQUEST_BYTES))[0]["outcome"] == "compiled"
    with farm.switch("over"):
        assert "over the limit of 32 MiB" in farm.post(over)[0]["failure"]["log"]
    line, entry = farm.post(under)
    assert line["outcome"] == "hit"
    assert len(decode_entry(entry, key_of(under)).outputs["cubin"]) == MAX_OUTPUT_BYTES
    assert farm.service.http.get(f"/v1/entries/{key_of(over)}").status_code == 404


def test_tls_and_a_password_work_and_stay_out_of_the_log(tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "crt", unused_url().rpartition(":")[2]
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*making.split(), *names], check=True, capture_output=True)
    flags = (
        f"--port 0 --bind 127.0.0.1 --tls-port {port} --tls-auth-clients no --requirepass hunter/2"
    )
    files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--dir", tmp_path]
    url = f"rediss://:hunter%2F2@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
    # Stands for a library that quotes its URL.
    prelude = f"import atexit, logging\natexit.register(logging.error, 'at %s', {url!r})\n"
    variables = {"LOG_LEVEL": "DEBUG"}
    with (
        subprocess.Popen([find_program(), *flags.split(), *files]) as server,
        contextlib.ExitStack() as exits,
    ):
        exits.callback(server.kill)
        queue = exits.enter_context(redis.Redis.from_url(url))
        wait_until(lambda: answers(queue))
        with Worker(tmp_path, [url, url], prelude=prelude, variables=variables) as worker:
            queues = queues_of(wait_until(lambda: worker.heartbeat(queue), 120).toolchain)
            wait_until(lambda: all(queue.exists(f"{name}:stream") for name in queues))
            server.kill()
            wait_until(lambda: "cannot be reached" in worker.output)
    assert worker.process.returncode == 0
    assert "at ***" in worker.output
    assert "hunter" not in worker.output and "rediss://" not in worker.output


@pytest.mark.parametrize("url", ["redis://:hunter/2@localhost", "redis://:hunter@localhost?what=1"])
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigurationError, match="malformed") as caught:
        connect(url, "queue", 1)
    assert "hunter" not in str(caught.value) and caught.value.__suppress_context__


def test_a_wrong_password_is_an_error_at_start(farm):
    with farm.service.redis("queue") as queue:
        url = f"unix://nobody:hunter2@{queue.get_connection_kwargs()['path']}"
    flags = [f"--redis-{which}-url={url}" for which in ("cache", "queue")]
    ran = warm.run([*CUKILN, "worker", *flags])
    assert (ran.returncode, ran.stderr) == (
        2,
        "cukiln: the cache's Redis refuses the URL's password\n",
    )
