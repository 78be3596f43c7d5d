"""Hits are answered ahead of FastAPI, and must pass the same guards."""

import socket
import subprocess
import time

import httpx
import pytest

from benchmarks.made_up import entry_for, key_number
from cukiln_core.jobs import entry_name
from tests.support import warm
from tests.support.service import CUKILN, Service

KEYS = [key_number(number) for number in range(2)]
ENTRIES = [entry_for(key, 200_000) for key in KEYS]


def token(folder, *words):
    command = [*CUKILN, "token", *words, "--data-dir", folder]
    return f"Bearer {warm.run(command).stdout.strip()}"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    admin, passing = (
        token(folder, "create", name, "--role=admin") for name in ("admin", "passing")
    )
    with Service(folder, "--workers", "0", "--require-tokens") as service, service.redis() as cache:
        cache.mset(dict(zip(map(entry_name, KEYS), ENTRIES, strict=True)))
        service.http.headers["Authorization"], service.passing = admin, passing
        yield service


def hit(service, number=0, **headers):
    return service.http.get(f"/v1/entries/{KEYS[number]}", headers=headers)


def test_every_hit_is_alike_and_counted(guarded):
    before = guarded.stats()["outcomes"]["hit"]
    replies = [hit(guarded, number % 2, **{"CuKiln-Job": "often"}) for number in range(40)]
    assert [reply.content for reply in replies] == ENTRIES * 20
    assert len({frozenset(reply.headers) for reply in replies}) == 1
    assert len({reply.headers["x-request-id"] for reply in replies}) == 40
    assert guarded.stats()["outcomes"]["hit"] - before == 40
    assert guarded.sql("SELECT count FROM uses WHERE job = 'often'") == [(20,), (20,)]


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Origin": "https://other.invalid"}, 403),
        ({"CuKiln-Protocol": "1"}, 400),
    ],
)
def test_a_hit_does_not_let_the_next_request_in(guarded, header, status):
    assert [hit(guarded).status_code for _ in range(2)] == [200, 200]
    assert [hit(guarded, **header).status_code for _ in range(2)] == [status, status]


def test_other_methods_keys_and_ids_are_told_apart(guarded):
    hit(guarded)
    assert guarded.http.delete(f"/v1/entries/{KEYS[0]}").status_code == 405
    hit(guarded)
    assert guarded.http.get(f"/v1/entries/{'0' * 64}").status_code == 404
    assert guarded.http.get(f"/v1/entries/{KEYS[0]}0").status_code == 422
    ids = ["mine", "mine", "another", "not usable"]
    echoed = [hit(guarded, **{"X-Request-ID": sent}).headers["x-request-id"] for sent in ids]
    assert echoed[:3] == ids[:3] and len(bytes.fromhex(echoed[3])) == 8


def test_each_hit_is_counted_under_its_own_job(guarded):
    for job in ("first", "first", "second", "first"):
        hit(guarded, **{"CuKiln-Job": job})
    counted = guarded.sql("SELECT job, count FROM uses WHERE job IN ('first', 'second')")
    assert dict(counted) == {"first": 3, "second": 1}


def test_a_revoked_token_ends_a_stream_of_hits(guarded):
    with httpx.Client(headers={"Authorization": guarded.passing}, trust_env=False) as http:
        revoke = [*CUKILN, "token", "revoke", "passing", "--data-dir", guarded.data_dir]
        with subprocess.Popen(revoke):
            deadline, statuses = time.monotonic() + 60, []
            while 401 not in statuses[-1:] and time.monotonic() < deadline:
                statuses.append(http.get(f"{guarded.url}/v1/entries/{KEYS[0]}").status_code)
    assert (statuses[0], statuses[-1]) == (200, 401)


def test_pipelined_hits_come_back_in_order(guarded):
    head = f"HTTP/1.1\r\nHost: a\r\nAuthorization: {guarded.http.headers['Authorization']}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", int(guarded.port)), 30)
    with connection, connection.makefile("rb") as replies:
        for _ in range(2):
            connection.sendall("".join(f"GET /v1/entries/{k} {head}" for k in KEYS * 30).encode())
            for entry in ENTRIES * 30:
                status, *_ = iter(replies.readline, b"\r\n")
                assert (status, replies.read(len(entry))) == (b"HTTP/1.1 200 OK\r\n", entry)
