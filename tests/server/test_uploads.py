"""Uploads over HTTP: what is stored, what is refused, and how both are counted."""

import hashlib
import json
import random
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from cukiln_core.entries import CachedResult, encode_entry, header_size
from cukiln_core.jobs import entry_name
from cukiln_core.limits import MAX_OUTPUT_BYTES, MAX_UPLOAD_BYTES, MIB
from cukiln_core.replies import frame
from tests.support.nvrtc import storing
from tests.support.requests import last_line
from tests.support.service import Service, wait_until
from tests.support.uploads import ask, fetch, is_stored_by, triton_stages, upload, with_nvrtc

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """It has no worker, and keeps nothing in its own memory."""
    with Service(tmp_path_factory.mktemp("farm"), "--workers", "0", "--memory-mb", "0") as service:
        yield service


def sealed(header, payload, kind=b"O"):
    """Gives an entry with a right checksum, whatever is in it."""
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    body = struct.pack(">4sBcII", b"KILN", 1, kind, len(header), len(payload)) + header + payload
    return body + hashlib.sha256(body).digest()


def parts_of(built):
    encoded = encode_entry(built.entry)
    end = 14 + header_size(encoded)
    return json.loads(encoded[14:end]), encoded[end:-32], encoded[5:6]


def with_header(built, **members):
    header, payload, kind = parts_of(built)
    return frame(built.request.to_json(), sealed(header | members, payload, kind))


def counts(farm):
    stats = farm.stats()
    outcomes = stats["outcomes"]
    return outcomes["compiled"], outcomes["joined"], stats["uploads"], stats["nvrtc_runs"]


def added(before, after):
    return tuple(new - old for old, new in zip(before, after, strict=True))


def test_an_upload_is_a_hit_for_the_next_client_and_names_its_true_writer(farm):
    built = with_nvrtc()
    claims = {"writer": "worker trusted", "load_check": {"loaded": True}, "unknown": 1}
    assert is_stored_by(farm, built, body=with_header(built, **claims))
    line, rest = last_line(ask(farm, built.request, lease="always"))
    assert line["outcome"] == "hit"
    assert rest == encode_entry(built.entry._replace(writer="owner"))
    assert farm.stored_file(built.key).read_bytes() == rest
    assert farm.http.get("/v1/toolchains").json()["may_upload"]


def test_an_upload_is_counted_explained_and_recorded_like_a_workers_build(farm):
    source, before = storing().replace("store", "explained"), counts(farm)
    first, second = with_nvrtc(source), with_nvrtc(source, target="sm_80")
    job = {"CuKiln-Job": "explained"}
    assert [is_stored_by(farm, each, job) for each in (first, second, second)] == [
        True,
        True,
        False,
    ]
    assert added(before, counts(farm)) == (2, 1, 2, 3)
    misses = farm.http.get("/v1/misses", params={"job": "explained"}).json()["misses"]
    assert [miss["kind"] for miss in misses] == ["joined", "target", "first seen"]
    assert farm.http.get(f"/v1/requests/{first.key}").json() == first.request.to_json()
    assert farm.sql("SELECT worker, seconds FROM runs WHERE key = ?", first.key) == [
        ("owner", 0.25)
    ]


def test_of_many_uploads_at_once_the_first_stands(farm):
    built = with_nvrtc()
    with ThreadPoolExecutor(8) as pool:
        stored = [*pool.map(lambda n: is_stored_by(farm, built.but(log=str(n))), range(8))]
    assert stored.count(True) == 1
    assert fetch(farm, built.key).final.log == str(stored.index(True))


def test_an_entry_that_only_the_durable_store_has_stands_too(farm):
    built = with_nvrtc()
    assert is_stored_by(farm, built)
    farm.stored_file(built.key)
    with farm.redis() as cache:
        cache.delete(entry_name(built.key))
    assert not is_stored_by(farm, built.but(log="second"))
    assert fetch(farm, built.key).final.log == ""


def test_an_entry_stands_while_the_durable_store_cannot_be_read(farm):
    built = with_nvrtc()
    assert is_stored_by(farm, built)
    folder = farm.stored_file(built.key).parent
    with farm.redis() as cache:
        cache.delete(entry_name(built.key))
    folder.rename(away := folder.with_name("away"))
    folder.symlink_to(folder.name)  # a loop, so that a read fails
    try:
        assert not is_stored_by(farm, built.but(log="second"))
    finally:
        folder.unlink()
        away.rename(folder)
    assert fetch(farm, built.key).final.log == ""


def test_a_damaged_copy_is_no_entry(farm):
    built = with_nvrtc()
    assert is_stored_by(farm, built)
    (file := farm.stored_file(built.key)).write_bytes(b"damaged")
    with farm.redis() as cache:
        cache.setrange(entry_name(built.key), 300, "?!")
    assert is_stored_by(farm, built.but(log="second"))
    assert fetch(farm, built.key).final.log == "second"
    wait_until(lambda: b"second" in file.read_bytes())


def test_only_a_request_for_ptx_may_have_no_cubin(farm):
    assert is_stored_by(farm, with_nvrtc(target="compute_90"))
    _, last = triton_stages()
    no_cubin = last.but(outputs={"cubin": b"", "extras": b"{}"})
    assert upload(farm, no_cubin).status_code == 422
    only_ptx = no_cubin._replace(request=last.request._replace(stages=["ttir", "ptx"]))
    assert is_stored_by(farm, only_ptx.but(key=only_ptx.key))


def test_a_large_request_and_a_large_entry_are_checked_like_small_ones(farm):
    built = with_nvrtc(storing(before=" " * MIB), extra=["-DA", "-DB"])
    assert "flags" in upload(farm, built.but(flags=built.entry.flags[:-1])).json()["detail"]
    assert is_stored_by(farm, built)
    assert fetch(farm, built.key).final == built.entry._replace(writer="owner")
    assert farm.http.get(f"/v1/requests/{built.key}").json() == built.request.to_json()
    built = with_nvrtc()
    cubin = built.entry.main_output + random.randbytes(4 * MIB)
    assert is_stored_by(farm, built.but(outputs={"cubin": cubin, "extras": b""}))
    assert fetch(farm, built.key).final.main_output == cubin


def bad_bodies(built):
    sent, cubin = built.request.to_json(), built.entry.main_output
    header, payload, _ = parts_of(built)
    for members in (
        {"key": "0" * 64},
        {"assembly": header["assembly"] | {"target": "sm_80"}},
        {"assembly": header["assembly"] | {"memcheck": 0}},
        {"flags": []},
        *({"seconds": each} for each in (float("nan"), float("inf"), -1, 1e300, "1", True, None)),
        {"cpu_seconds": [1]},
        *({"log": each} for each in (None, 5, "\ud800", "x" * MIB)),
        {"outputs": [["../cubin", len(cubin)]]},
        {"outputs": []},
    ):
        yield with_header(built, **members)
    for outputs in (
        {},
        {"cubin": cubin},
        {"extras": b"", "cubin": cubin},
        {"cubin": cubin[:-200], "extras": b""},
        {"cubin": b"", "extras": b""},
        {"cubin": cubin, "extras": b"\x80\x04pickled"},
        {"cubin": cubin + bytes(MAX_OUTPUT_BYTES), "extras": b""},
    ):
        yield built.but(outputs=outputs).body
    yield frame(sent, sealed(header, zlib.compress(bytes(3 * MAX_OUTPUT_BYTES))))
    yield frame(sent, sealed(header, zlib.compress(b"\n" + cubin), b"C"))
    yield frame(sent, sealed(header | {"bytecode_key": "0" * 64}, payload, b"S"))
    yield from (frame(sent, sealed(each, payload)) for each in (b"[]", b"7", b"[" * 100_000))
    yield frame(sent | {"source": "another"}, encode_entry(built.entry))
    yield frame(sent | {"unknown": 1}, encode_entry(built.entry))
    yield from (b"", b"\n", frame(sent), built.body[:-1], built.body + b"x")


def test_a_bad_upload_is_refused_and_changes_nothing(farm):
    built, with_nonce, before = with_nvrtc(), with_nvrtc(nonce="a" * 32), counts(farm)
    for number, body in enumerate([*bad_bodies(built), with_nonce.body]):
        response = upload(farm, built, body=body)
        assert response.status_code == 422, number
        assert len(response.json()["detail"]) < 300
    assert upload(farm, built, {"Content-Type": "text/plain"}).status_code == 415
    assert farm.http.post("/v1/uploads/source").status_code == 404
    assert (counts(farm), fetch(farm, built.key)) == (before, None)
    assert farm.http.get(f"/v1/requests/{built.key}").status_code == 404


def test_an_oversized_upload_is_refused_before_its_body_is_sent(farm):
    head = (
        "POST /v1/uploads/nvrtc HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/octet-stream\r\nContent-Length: {MAX_UPLOAD_BYTES + 1}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", int(farm.port)), timeout=5) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert upload(farm, with_nvrtc(), body=b" " * (9 * MIB) + b"\n").status_code == 413


def test_no_fuzzed_header_breaks_the_server_or_what_reads_the_entry(farm):
    rng = random.Random(24)
    odd = [
        None,
        True,
        -1,
        0,
        1.5,
        10**400,
        float("nan"),
        "",
        "\0",
        "\ud800",
        [],
        [[]],
        {},
        {"a": 1},
    ]
    for _ in range(150):
        first, last = triton_stages()
        if (built := rng.choice([first, last])) is first:
            assert is_stored_by(farm, last)
        names = [*parts_of(built)[0], "writer", "load_check", "cpu_seconds", "details"]
        body = with_header(built, **{rng.choice(names): rng.choice(odd)})
        if rng.random() < 0.2:
            body = bytearray(body)
            body[rng.randrange(len(body))] ^= 1 << rng.randrange(8)
        status = upload(farm, built, body=bytes(body)).status_code
        assert status in (200, 422)
        if status == 200:
            assert fetch(farm, built.key).final.writer == "owner"
            page = farm.http.get(f"/v1/dashboard/entries/{built.key}").raise_for_status()
            json.loads(page.text, parse_constant=pytest.fail)
    assert "Traceback" not in farm.output


@pytest.mark.parametrize("padding", [0, MIB])
def test_a_triton_source_leads_to_its_second_stage_and_is_no_outcome(farm, padding):
    first, last = triton_stages(padding=padding)
    job = {"CuKiln-Job": first.request.kernel}
    assert upload(farm, first).status_code == 409
    assert is_stored_by(farm, last, job)
    before = counts(farm)
    assert [is_stored_by(farm, first, job) for _ in range(2)] == [True, False]
    assert added(before, counts(farm)) == (0, 0, 1, 0)
    found = fetch(farm, first.key)
    assert found[:2] == tuple(each.entry._replace(writer="owner") for each in (first, last))
    misses = farm.http.get("/v1/misses", params={"kernel": first.request.kernel}).json()["misses"]
    assert [miss["key"] for miss in misses] == [last.key]
    assert ask(farm, first.request).status_code == 404


def test_a_triton_source_must_make_the_request_that_it_points_to(farm):
    (first, last), (_, another) = triton_stages(), triton_stages()
    assert is_stored_by(farm, last)
    assert is_stored_by(farm, another)
    for members in (
        {"next_key": another.key},
        {"content": b"\xff"},
        {"details": {}},
        {"details": first.entry.details | {"findings": "odd"}},
        {"details": first.entry.details | {"tritons_key": 1}},
    ):
        assert upload(farm, first.but(**members)).status_code == 422
    for ir, files in (("\0", {}), ("", {"k.py": [0, 0]})):
        key = last._replace(request=first.request.with_ir(ir, files)).key
        unsendable = first.but(
            content=ir.encode(), details=first.entry.details | {"files": files}, next_key=key
        )
        assert upload(farm, unsendable).status_code == 422
    assert fetch(farm, first.key) is None


def test_a_kernel_that_is_reported_by_both_its_keys_is_one_kernel(farm):
    (first, last), (unknown, only_lowered) = triton_stages(), triton_stages()
    job = {"CuKiln-Job": first.request.kernel}
    assert all(is_stored_by(farm, built) for built in (last, first, only_lowered))
    program = {"program": "b" * 64, "variant": ""}
    keys = [first.key, last.key, unknown.key, only_lowered.key]
    report = {
        "outcomes": {"local_hit": 2},
        "reasons": {},
        "uses": {first.key: 1, unknown.key: 1},
        "also_used": {last.key: 1, only_lowered.key: 1},
        "working_set": program | {"entry_keys": keys, "tuning_keys": []},
    }
    before = sum(farm.stats()["outcomes"].values())
    farm.http.post("/v1/reports", json=report, headers=job).raise_for_status()
    assert sum(farm.stats()["outcomes"].values()) == before + 2
    used = farm.http.get("/v1/requests", params={"job": first.request.kernel}).json()
    assert {each["key"] for each in used} == {first.key, only_lowered.key}
    _, line, rest = farm.http.post("/v1/prefetch", json=program, headers=job).content.split(
        b"\n", 2
    )
    (key, size), (other_key, _) = json.loads(line)["results"]
    assert (key, other_key) == (first.key, only_lowered.key)
    assert CachedResult.from_bytes(rest[:size], key).final.key == last.key
    listed = farm.http.get("/v1/dashboard/entries", params={"text": first.request.kernel}).json()
    assert [row["key"] for row in listed["rows"]] == [first.key]
