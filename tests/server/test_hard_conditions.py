"""Input that is too large or too slow, and surroundings that are not as the manual has them."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import redis
from sqlalchemy.exc import OperationalError

from cukiln_core.cores import usable_cores
from cukiln_core.errors import ConfigurationError
from cukiln_core.requests import key_of
from cukiln_core.settings import ServiceSettings
from cukiln_server.background import Outage, keep_running
from cukiln_server.db import purges
from cukiln_server.db.engine import open_engine
from cukiln_server.runtime import embedded_redis, listening
from cukiln_server.runtime.redis_connections import check_external
from tests.support import virtual_time
from tests.support.farm import free_ports
from tests.support.kernels import filling, signature, stock
from tests.support.network import Relay, unused_url
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.service import Service, wait_until


def peak_megabytes(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10


@pytest.mark.parametrize("count", [40_000, 600_000])
def test_a_bad_body_costs_the_server_little_memory(service, count):
    before, names = peak_megabytes(service), dict.fromkeys(map(str, range(count)), 0)
    for path, body in (
        ("compile/source", {"functions": [{}] * 4 * count}),
        ("compile/source", names),
        ("compile/nvrtc", {"headers": names}),
        ("reports", {"uses": names}),
    ):
        assert service.http.post(f"/v1/{path}", json=body).status_code == 422
    assert peak_megabytes(service) - before < 100


def test_a_large_source_request_is_compiled_recorded_and_explained(service, write):
    kernel = write(filling().rstrip() + f"  # {'x' * 2_000_000}\n").kernel
    request = source_request(kernel, toolchain=toolchain_of(service))
    line, entries = last_line(service.http.post("/v1/compile/source", json=request.to_json()))
    assert (line["outcome"], entries) == (
        "compiled",
        service.http.get(f"/v1/entries/{key_of(request)}").content,
    )
    recorded = service.http.get(f"/v1/requests/{key_of(request)}").json()
    assert recorded == json.loads(json.dumps(request.to_json()))
    [miss] = service.http.get("/v1/misses", params={"key": key_of(request)}).json()["misses"]
    assert (miss["kernel"], "too large" in miss["reason"]) == ("kernel", True)


def test_a_head_is_limited_in_size(service):
    assert service.http.get("/healthz", headers={"X-Long": "a" * 60_000}).is_success
    for earlier in (b"", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", service.port)) as connection:
            connection.sendall(earlier + b"GET /healthz HTTP/1.1\r\nX-Long: ")
            with pytest.raises(ConnectionError):
                connection.sendall(b"a" * (24 << 20))


def test_a_connection_may_not_be_silent_or_trickle_but_may_wait_for_its_reply(monkeypatch):
    monkeypatch.setattr(listening, "_KEEP_ALIVE_SECONDS", 0.5)

    async def slow(scope, receive, send):
        await asyncio.sleep(1.5)
        await send({"type": "http.response.start", "status": 204, "headers": []})
        await send({"type": "http.response.body"})

    async def reply_to(port, *pieces):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0.2)
            return (await asyncio.wait_for(reader.read(), 20))[:12]
        return b""

    async def main():
        server, whole = listening.HttpServer(slow, ServiceSettings()), b"GET / HTTP/1.1\r\n\r\n"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving, port = asyncio.create_task(server.serve([listener])), listener.getsockname()[1]
            asked = (), [bytes([byte]) for byte in whole], [whole]
            replies = await asyncio.gather(*(reply_to(port, *pieces) for pieces in asked))
            server.should_exit = True
            await serving
        return replies

    assert asyncio.run(main()) == [b"", b"", b"HTTP/1.1 204"]


def test_a_long_tmpdir_that_is_then_removed(tmp_path, new_client, cold):
    (scratch := tmp_path / ("t" * 100)).mkdir()
    with Service(tmp_path / "data", "--workers=1", "--cache-mb=1", TMPDIR=str(scratch)) as service:
        client = new_client(service.url, CUKILN_STRICT=1)
        client.compile(cold(), signature(), "sm_90")
        time.sleep(1)  # for the spares
        shutil.rmtree(scratch)
        time.sleep(2)
        assert client.compile(kernel := cold(), signature(), "sm_90").cubin == stock(kernel)
        assert len(service.stored_cubins()) == 2


def test_background_work_is_logged_and_goes_on(caplog):
    errors, outage = [ValueError("a bug"), None], Outage("it cannot be done", OperationalError)

    async def work():
        if error := errors.pop(0):
            raise error

    virtual_time.run(keep_running(work))
    for fails in (True, True, False, True):
        with outage:
            if fails:
                raise OperationalError("", None, OSError("SQL is away"))
    assert (errors, "a bug" in caplog.text) == ([], True)
    assert caplog.messages[1:] == ["it cannot be done: SQL is away"] * 2


def test_old_purges_that_no_client_is_told_of_are_deleted(tmp_path, monkeypatch):
    engine = open_engine(tmp_path / "cukiln.sqlite")
    with engine.begin() as connection, monkeypatch.context() as long_ago:
        long_ago.setattr(time, "time", lambda: 0)
        for batch in range(5):
            purges.add_purge(connection, [f"{batch}{n:063x}" for n in range(4000)])
    engine.dispose()
    with Service(tmp_path, "--workers=0") as service:
        wait_until(lambda: service.sql("SELECT number FROM purges") == [(3,), (4,), (5,)])
        [[epoch]] = service.sql("SELECT epoch FROM purges WHERE number = 3")
        service.stop()
        service.start()
        told = [
            service.http.get("/v1/purges", params={"since": e}).json()["digests"]
            for e in (epoch, "")
        ]
    assert (len(told[0]), told[1]) == (8000, None)


@contextlib.contextmanager
def redis_with(folder, *flags):
    port = next(free_ports())
    command = [embedded_redis.find_program(), "--port", str(port), "--bind", "127.0.0.1", *flags]
    with subprocess.Popen(
        [*command, "--save", ""], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        try:
            with redis.Redis(port=port) as connection:
                wait_until(lambda: _answers(connection))
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def _answers(connection):
    with contextlib.suppress(redis.ConnectionError):
        return connection.ping()


def test_a_redis_that_would_serve_badly_is_named_at_start(tmp_path, redis_url, caplog):
    with redis_with(tmp_path, "--cluster-enabled", "yes") as url:
        for urls in ((url, redis_url), (redis_url, url)):
            with pytest.raises(ConfigurationError, match="cluster mode"):
                check_external(*urls)
    with redis_with(tmp_path, "--maxmemory", "8mb", "--maxmemory-policy", "volatile-lru") as url:
        check_external(url, redis_url)
    with redis_with(tmp_path, "--client-output-buffer-limit", "pubsub 1mb 0 0") as url:
        check_external(redis_url, url)
    policy, buffers = caplog.messages
    assert "volatile-lru" in policy and "client-output-buffer-limit" in buffers


def test_two_farms_on_one_redis_count_only_their_own_runs(tmp_path, new_client, cold):
    with redis_with(tmp_path) as url, contextlib.ExitStack() as exits:
        idle, busy = (
            exits.enter_context(
                Service(
                    tmp_path / n,
                    f"--workers={n}",
                    f"--redis-cache-url={url}/{n}",
                    f"--redis-queue-url={url}/{n}",
                )
            )
            for n in "01"
        )
        with busy.expect_runs(1, 1):
            new_client(busy.url, CUKILN_STRICT=1).compile(cold(), signature(), "sm_90")
        assert idle.runs() == (0, 0)


def test_redis_6_on_the_path_is_passed_over(tmp_path, monkeypatch):
    usual = embedded_redis.find_program()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (program := tmp_path / "valkey-server").touch(0o755)
    for version, chosen in (("6.2.14", usual), ("7.0.0", str(program))):
        program.write_text(f"#!/bin/sh\necho Redis server v={version} sha=0")
        assert embedded_redis.find_program() == chosen


def test_a_damaged_valkey_is_passed_over_or_installed_again(tmp_path, monkeypatch):
    usual, prefix = embedded_redis.find_program(), tmp_path / "cukiln/valkey"
    program = prefix / "bin/valkey-server"

    async def install(_):  # a real one needs the network
        program.parent.mkdir(parents=True)
        program.symlink_to(usual)

    program.parent.mkdir(parents=True)
    for file in (program, prefix / "complete"):
        file.touch(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(embedded_redis, "_install", install)
    assert os.path.samefile(embedded_redis.find_program(), usual)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_slots_follow_a_cgroups_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in (files | {"own": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path, tmp_path / "own") == cores


def test_a_wide_workers_pools_follow_its_slots(redis_url):
    from docket import Docket

    from cukiln_worker.queue.connections import with_room_for

    async def main():
        async with Docket("queue", with_room_for(redis_url, 192)) as docket, docket.redis() as ours:
            return await asyncio.gather(*(ours.blpop(["nothing"], 1) for _ in range(2 * 192)))

    assert set(asyncio.run(main())) == {None}


@pytest.mark.parametrize(
    ("value", "error"), [("0", "cannot open"), ("none", "cannot open"), ("x", "must be")]
)
def test_prepare_threshold_in_the_databases_url(value, error):
    with pytest.raises(ConfigurationError, match=error):
        open_engine(f"{unused_url().replace('http', 'postgresql')}/x?prepare_threshold={value}")


def test_requests_name_their_agent_and_a_warning_names_the_proxy(
    service, new_client, cold, warnings_of
):
    with Relay(service.port) as proxy:
        proxy.fault = "gateway"
        client = new_client(service.url, http_proxy=proxy.url)
        assert client.compile(cold(), signature(), "sm_90").outcome == "fallback"
        proxy.fault = None
        new_client(proxy.url, http_proxy="").compile(cold(), signature(), "sm_90")
    assert all(b"User-Agent: cuKiln" in request for request in proxy.requests)
    assert "HTTP 502 Bad Gateway, by way of the proxy in http_proxy" in warnings_of()[0]
