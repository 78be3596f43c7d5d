"""A client, a server or a worker that speaks another protocol is told so, and does no harm."""

import asyncio
import contextlib
import hashlib
import json
import struct
import subprocess
import time

import pytest
from redis.asyncio import Redis

import cukiln
from cukiln._cli.main import build_parser
from cukiln._transport import api, http
from cukiln_compilers import all_compilers
from cukiln_core.entries import check_entry, decode_entry
from cukiln_core.errors import DamagedEntry
from cukiln_core.jobs import WORKERS_HASH, Lease, events_channel
from cukiln_core.protocol import PROTOCOL, WORKER_MISMATCH
from cukiln_worker.queue.mismatch import keep_watching_for_mismatch
from cukiln_worker.stopping import run_until
from tests.support.heartbeats import heartbeat_of
from tests.support.kernels import export, signature, stock
from tests.support.requests import ANY_TOOLCHAIN, source_request, toolchain_of
from tests.support.service import CUKILN

LATER = str(int(PROTOCOL) + 1)
MISMATCH = f"the client speaks protocol '{LATER}' and the server '{PROTOCOL}'; upgrade"


@pytest.fixture
def _later_client(monkeypatch):
    for module in (api, http):
        monkeypatch.setattr(module, "PROTOCOL", LATER)


@pytest.mark.usefixtures("_later_client")
def test_another_protocol_is_named_once_and_the_program_goes_on(
    service, new_client, cold, warnings_of
):
    client = new_client(service.url)
    with service.expect_runs(0, 0):
        for kernel in (cold(), cold()):
            result = client.compile(kernel, signature(), "sm_90")
            assert (result.outcome, result.reason) == ("fallback", "another protocol version")
            assert result.cubin == stock(kernel)
    [warning] = warnings_of()
    assert MISMATCH in warning


@pytest.mark.usefixtures("_later_client")
def test_strict_mode_and_the_doctor_name_it_too(client, cold, capsys):
    with pytest.raises(cukiln.CacheError, match=MISMATCH):
        client.compile(cold(), signature(), "sm_90")
    arguments = build_parser().parse_args(["doctor"])
    assert arguments.execute(arguments) == 1
    assert MISMATCH in capsys.readouterr().out


@pytest.mark.parametrize("theirs", ["1", LATER])
def test_the_server_names_its_protocol_and_refuses_another(service, theirs):
    refusal = service.http.get("/v1/stats", headers={"CuKiln-Protocol": theirs})
    assert (refusal.status_code, refusal.headers["CuKiln-Protocol"]) == (400, PROTOCOL)
    assert f"speaks protocol '{theirs}' and the server '{PROTOCOL}'" in refusal.json()["detail"]


@pytest.mark.parametrize("path", ["/", "/healthz", "/readyz", "/metrics", "/v1/stats"])
def test_a_caller_that_names_no_protocol_is_served(service, path):
    reply = service.http.get(path)
    assert "CuKiln-Protocol" not in reply.request.headers
    assert (reply.status_code, reply.headers["CuKiln-Protocol"]) == (200, PROTOCOL)


@pytest.mark.parametrize("theirs", [None, LATER], ids=["unnamed", "later"])
def test_a_worker_of_another_protocol_is_not_used_and_the_operator_sees_why(online, theirs):
    name = f"stranger-{theirs}"
    said = json.loads(heartbeat_of(name, 1, ANY_TOOLCHAIN).to_bytes())
    del said["protocol"]
    heartbeat = json.dumps(said | ({"protocol": theirs} if theirs else {}))
    with online.redis("queue") as queue:
        queue.hset(WORKERS_HASH, name, f"{time.time() + 600:.0f} {heartbeat}")
        try:
            stats = online.stats()
            assert (len(stats["workers"]), stats["mismatched_workers"]) == (1, [name])
            assert ANY_TOOLCHAIN.assembler not in online.http.get("/v1/toolchains").text
            assert f"{name} {WORKER_MISMATCH}" in online.http.get("/v1/dashboard/health").text
            for command, status in (("stats", 0), ("doctor", 1)):
                ran = subprocess.run([*CUKILN, command], capture_output=True, text=True)
                [line] = (line for line in ran.stdout.splitlines() if name in line)
                assert (ran.returncode, WORKER_MISMATCH in line) == (status, True)
        finally:
            queue.hdel(WORKERS_HASH, name)
    assert online.output.count(f"{name} {WORKER_MISMATCH}") == 1
    assert online.stats()["mismatched_workers"] == []


def test_no_two_protocols_share_a_queue(service, cold, monkeypatch):
    toolchain = toolchain_of(service)
    request = source_request(cold(), toolchain=toolchain)
    ours = all_compilers.queues_of(toolchain).keys()
    assert all_compilers.queue_for(request) in ours
    monkeypatch.setattr(all_compilers, "PROTOCOL", LATER)
    assert all_compilers.queue_for(request) not in ours
    assert ours.isdisjoint(all_compilers.queues_of(toolchain))


@pytest.mark.parametrize(
    ("channels", "warnings"),
    [
        ([], 0),
        (["cukiln:events"], 1),
        ([f"cukiln:events:v{LATER}:0"], 1),
        (["cukiln:events", events_channel(0)], 0),
        ([events_channel(1)], 0),
    ],
    ids=["no server", "an earlier one", "a later one", "ours too", "another farm's"],
)
def test_a_worker_warns_once_if_its_servers_speak_another(redis_url, channels, warnings, caplog):
    async def watch():
        async with (
            contextlib.aclosing(Redis.from_url(redis_url)) as redis,
            redis.pubsub() as server,
        ):
            for channel in channels:
                await server.subscribe(channel)
                assert await server.get_message(timeout=20)
            await redis.config_resetstat()
            watching = keep_watching_for_mismatch(redis, Lease(0.01))
            task = asyncio.create_task(run_until(ended := asyncio.Event(), watching))
            while await times_asked(redis) < 3 and not task.done():
                await asyncio.sleep(0.01)
            ended.set()
            await task

    async def times_asked(redis):
        return (await redis.info("commandstats")).get("cmdstat_pubsub|channels", {}).get("calls", 0)

    asyncio.run(watch())
    assert caplog.text.count(f"gets no jobs, since it speaks protocol {PROTOCOL}") == warnings


def test_an_unknown_member_of_a_stored_entry_is_ignored(client, online, cold):
    more = {"added_later": 1}
    key = client.compile_tileir(export(cold(), output_format="tileir_bytecode"), "sm_90").key
    stored = online.http.get(f"/v1/entries/{key}").content
    end = 14 + struct.unpack_from(">I", stored, 6)[0]

    def with_members(members):
        header = json.dumps(json.loads(stored[14:end]) | members).encode()
        body = (
            stored[:6] + struct.pack(">I", len(header)) + stored[10:14] + header + stored[end:-32]
        )
        return body + hashlib.sha256(body).digest()

    assert decode_entry(with_members(more), key) == decode_entry(stored, key)
    with pytest.raises(DamagedEntry):  # so the server builds it again, and does not serve it
        check_entry(with_members({"assembly": {"mode": "O4"}}), key)


def test_an_event_that_cannot_be_read_does_not_stop_the_server(client, online, cold):
    with online.redis("queue") as queue:
        assert queue.publish(events_channel(0), b"{}") == 1
    assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"


def test_an_unknown_reason_does_not_cost_the_report(service):
    before = service.stats()
    report = {"outcomes": {"fallback": 1}, "reasons": {"added later": 1}}
    service.http.post("/v1/reports", json=report).raise_for_status()
    after = service.stats()
    assert after["outcomes"]["fallback"] - before["outcomes"]["fallback"] == 1
    assert "added later" not in after["reasons"]
