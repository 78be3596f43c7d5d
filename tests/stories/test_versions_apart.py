"""A client and a server of different releases."""

import hashlib
import json
import struct
import time

import pytest

import cukiln
from cukiln._cli.main import build_parser
from cukiln._transport import api, http
from cukiln_core.entries import check_entry, decode_entry
from cukiln_core.errors import DamagedEntry
from cukiln_core.jobs import EVENTS_CHANNEL, WORKERS_HASH, Heartbeat, JobEvent
from tests.support.kernels import export, signature
from tests.support.requests import ANY_TOOLCHAIN

MISMATCH = "the client speaks protocol '2' and the server '1'; upgrade"


@pytest.fixture
def _later_client(monkeypatch):
    for module in (api, http):
        monkeypatch.setattr(module, "PROTOCOL", "2")


@pytest.mark.usefixtures("_later_client")
def test_another_protocol_is_named_once_and_the_program_goes_on(
    service, new_client, cold, warnings_of
):
    client = new_client(service.url)
    with service.expect_runs(0, 0):
        for kernel in (cold(), cold()):
            result = client.compile(kernel, signature(), "sm_90")
            assert (result.outcome, result.reason) == ("fallback", "another protocol version")
            assert result.cubin == export(kernel)
    [warning] = warnings_of()
    assert MISMATCH in warning


@pytest.mark.usefixtures("_later_client")
def test_strict_mode_and_the_doctor_name_it_too(client, cold, capsys):
    with pytest.raises(cukiln.CacheError, match=MISMATCH):
        client.compile(cold(), signature(), "sm_90")
    arguments = build_parser().parse_args(["doctor"])
    assert arguments.execute(arguments) == 1
    assert MISMATCH in capsys.readouterr().out


def test_the_server_names_its_protocol_and_refuses_another(service):
    assert service.http.get("/healthz").headers["CuKiln-Protocol"] == "1"
    refusal = service.http.get("/v1/stats", headers={"CuKiln-Protocol": "2"})
    assert (refusal.status_code, refusal.headers["CuKiln-Protocol"]) == (400, "1")
    assert MISMATCH in refusal.json()["detail"]


def test_members_that_a_later_release_adds_are_ignored(client, online, cold):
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

    worker = Heartbeat("w", 1, ANY_TOOLCHAIN, [], [], {})
    said = json.loads(worker.to_bytes())
    said["toolchain"] |= more
    assert Heartbeat.from_bytes(json.dumps(said | more).encode()) == worker
    event = JobEvent(key, "assembler", "w", None, 0)
    assert JobEvent.from_bytes(json.dumps(json.loads(event.to_bytes()) | more).encode()) == event


def test_messages_that_cannot_be_read_do_not_stop_the_server(client, online, cold):
    with online.redis("queue") as queue:
        queue.hset(WORKERS_HASH, "later", b'%d {"toolchain": {}}' % time.time())
        queue.publish(EVENTS_CHANNEL, b"{}")
        assert len(online.stats()["workers"]) == 1
        assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
        queue.hdel(WORKERS_HASH, "later")


def test_a_reason_of_a_later_release_does_not_cost_the_report(service):
    before = service.stats()
    report = {"outcomes": {"fallback": 1}, "reasons": {"added later": 1}}
    service.http.post("/v1/reports", json=report).raise_for_status()
    after = service.stats()
    assert after["outcomes"]["fallback"] - before["outcomes"]["fallback"] == 1
    assert "added later" not in after["reasons"]
