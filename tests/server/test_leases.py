"""Leases, over HTTP, on two servers that share their Redis."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from cukiln_compilers.cutile.compiler import FRONTEND
from cukiln_core.entries import CachedResult
from cukiln_core.limits import LEASE_SECONDS
from cukiln_core.requests import key_of
from cukiln_server.scheduler.leases import lease_name
from tests.support.entries import bytecode_request
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.service import Service, wait_until
from tests.support.uploads import (
    Built,
    Waiting,
    ask,
    create_token,
    fetch,
    is_stored_by,
    renew,
    take_lease,
    upload,
    with_nvrtc,
)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    tokens = {
        "reader": create_token(folder, "reader", "--role", "read"),
        "untrusted": create_token(folder, "untrusted", "--max-jobs", "1"),
    }
    with Service(folder, "--workers", "0") as service:
        service.tokens = tokens
        yield service


@pytest.fixture(scope="module")
def other(one, tmp_path_factory):
    urls = {
        f"CUKILN_REDIS_{role.upper()}_URL": f"unix://{one.redis(role).get_connection_kwargs()['path']}"
        for role in ("cache", "queue")
    }
    with Service(tmp_path_factory.mktemp("other"), "--workers", "0", **urls) as service:
        yield service


def let_lapse(service, key):
    with service.redis("queue") as queue:
        assert queue.pexpire(lease_name(key), 1)


def for_the_worker(service):
    return with_nvrtc(None, toolchain_of(service).compilers["nvrtc"])


def test_of_many_clients_on_two_servers_one_gets_the_lease_and_the_others_its_entry(one, other):
    built = with_nvrtc()
    with ThreadPoolExecutor(12) as pool:
        asking = [
            pool.submit(lambda s=server: last_line(ask(s, built.request, lease="if_no_worker")))
            for server in (one, other) * 6
        ]
        granted, _ = next(as_completed(asking)).result()
        time.sleep(0.5)
        assert sum(each.done() for each in asking) == 1
        assert is_stored_by(one, built, lease=granted["lease"])
        ends = [each.result() for each in asking if "lease" not in each.result()[0]]
    assert [line["outcome"] for line, _ in ends] == ["joined"] * 11
    assert {CachedResult.from_bytes(rest, built.key).final.writer for _, rest in ends} == {"owner"}


def test_waiters_have_the_entry_soon_after_its_upload(one, other):
    delays = {one: [], other: []}
    for _ in range(5):
        built = with_nvrtc()
        lease = take_lease(one, built.request)
        waiting = {server: Waiting(server, built.request) for server in delays}
        assert is_stored_by(one, built, lease=lease)
        uploaded_at = time.monotonic()
        for server, waiter in waiting.items():
            assert waiter.end()[0]["outcome"] == "joined"
            delays[server].append(time.monotonic() - uploaded_at)
    assert min(delays[one]) < 0.01
    assert min(delays[other]) < 0.1


@pytest.mark.parametrize("who", ["reader", "untrusted"])
def test_a_token_that_may_not_upload_gets_no_lease_and_waits_for_anothers(one, who):
    built, headers = with_nvrtc(), one.tokens[who]
    refused = ask(one, built.request, headers, lease="always")
    assert refused.status_code == 503  # no worker has this NVRTC
    lease = take_lease(one, built.request)
    assert renew(one, built.key, lease, True, headers).status_code == 403
    waiter = Waiting(one, built.request, headers, lease="always")
    assert is_stored_by(one, built, lease=lease)
    assert waiter.end()[0]["outcome"] == "joined"


def test_there_is_no_lease_for_prewarming_a_nonce_or_a_first_stage(one, cold):
    asked = [
        ask(one, with_nvrtc().request, lease="always", priority="prewarm"),
        ask(one, with_nvrtc(nonce="a" * 32).request, lease="always"),
        ask(one, source_request(cold()), lease="always"),
    ]
    assert [each.status_code for each in asked] == [503] * 3


@pytest.mark.parametrize("how", ["released", "lapsed"])
def test_one_connected_waiter_takes_over_and_the_rest_go_on_waiting(one, other, how):
    built = with_nvrtc()
    lease = take_lease(one, built.request)
    Waiting(one, built.request, lease="always").leave()
    reader = Waiting(one, built.request, one.tokens["reader"])
    heirs = [Waiting(other, built.request, lease="if_no_worker") for _ in range(3)]
    time.sleep(0.1)
    if how == "released":
        renew(one, built.key, lease, release=True)
    else:
        let_lapse(one, built.key)
    with ThreadPoolExecutor(3) as pool:
        ends = [pool.submit(heir.end) for heir in heirs]
        granted, _ = next(as_completed(ends, 3)).result()
        time.sleep(1)  # longer than the reader waits for an heir
        assert granted["lease"] != lease
        assert is_stored_by(other, built, lease=granted["lease"])
        assert [end.result()[0].get("outcome") for end in ends].count("joined") == 2
    assert reader.end()[0]["outcome"] == "joined"


def test_waiters_that_cannot_take_over_are_told_what_they_lack(one):
    built = with_nvrtc()
    lease = take_lease(one, built.request)
    waiters = [Waiting(one, built.request, headers) for headers in (None, one.tokens["reader"])]
    renew(one, built.key, lease, release=True)
    for failure in (waiter.end()[0]["failure"] for waiter in waiters):
        assert failure["kind"] == "unavailable" and "no worker has the NVRTC" in failure["log"]


def test_only_its_own_id_renews_or_releases_a_lease(one, other):
    kept, dropped = with_nvrtc(), with_nvrtc()
    lease, started = take_lease(one, kept.request), time.monotonic()
    take_lease(one, dropped.request)
    waiter = Waiting(other, kept.request, lease="always")
    with ThreadPoolExecutor(1) as pool:
        heir = pool.submit(Waiting(one, dropped.request, lease="always").end)
        while not heir.done():
            assert renew(other, kept.key, lease).json() == {"status": "ok"}
            assert renew(one, kept.key, "another", release=True).json() == {"status": "ok"}
            renew(one, dropped.key, lease)
            time.sleep(0.2)
    assert LEASE_SECONDS <= time.monotonic() - started < LEASE_SECONDS + 2
    assert "lease" in heir.result()[0]
    time.sleep(0.3)
    assert is_stored_by(one, kept, lease=lease)
    assert waiter.end()[0]["outcome"] == "joined"


def test_a_holder_that_wakes_late_may_still_be_the_first_to_upload(one, other):
    built = with_nvrtc()
    late = take_lease(one, built.request)
    renew(one, built.key, late, release=True)
    heirs = take_lease(other, built.request)
    waiter = Waiting(other, built.request)
    assert is_stored_by(one, built, lease=late)
    assert waiter.end()[0]["outcome"] == "joined"
    assert not is_stored_by(other, built, lease=heirs)


def test_a_lease_lasts_while_its_body_arrives_and_lapses_if_that_stops(one):
    slow, stopped = with_nvrtc(), with_nvrtc()
    leases = [take_lease(one, built.request) for built in (slow, stopped)]
    waiter, heir = (Waiting(one, built.request, lease="always") for built in (slow, stopped))

    def trickle():
        for at in range(16):
            yield slow.body[at : at + 1]
            time.sleep(0.5)
        yield slow.body[16:]

    def stop_until_taken_over():
        yield stopped.body[:100]
        assert "lease" in heir.end()[0]
        yield stopped.body[100:]

    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(upload, one, stopped, body=stop_until_taken_over(), lease=leases[1])
        assert is_stored_by(one, slow, body=trickle(), lease=leases[0])
        assert late.result(3).json() == {"stored": True}
    assert waiter.end()[0]["outcome"] == "joined"


@pytest.mark.parametrize("role", ["cache", "queue"])
def test_no_lease_is_granted_while_a_redis_is_frozen(one, role):
    built, process = with_nvrtc(), one.redis_process(role)
    process.send_signal(signal.SIGSTOP)
    try:
        started = time.monotonic()
        assert ask(one, built.request, lease="always").status_code == 503
        assert time.monotonic() - started < 5.5
    finally:
        process.send_signal(signal.SIGCONT)
    wait_until(lambda: ask(one, with_nvrtc().request, lease="always").status_code == 200)


def test_a_full_redis_ends_the_lease_and_no_other_is_granted_meanwhile(one):
    built = with_nvrtc()
    lease = take_lease(one, built.request)
    waiter = Waiting(one, built.request, lease="always")
    with one.redis() as cache:
        before = cache.config_get("maxmemory") | cache.config_get("maxmemory-policy")
        cache.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
        try:
            assert upload(one, built, lease=lease).status_code == 503
            assert waiter.end()[0]["failure"]["kind"] == "unavailable"
        finally:
            for name, setting in before.items():
                cache.config_set(name, setting)
    wait_until(lambda: ask(one, built.request, lease="always").status_code == 200)


def test_a_worker_builds_what_it_can_unless_the_client_says_always(service):
    line, rest = last_line(
        ask(service, (built := for_the_worker(service)).request, lease="if_no_worker")
    )
    [worker] = service.stats()["workers"]
    assert line["outcome"] == "compiled"
    assert CachedResult.from_bytes(rest, built.key).final.writer == f"worker {worker['name']}"
    assert take_lease(service, for_the_worker(service).request, lease="always")


def test_a_worker_leaves_a_leased_key_alone_until_the_lease_is_over(service):
    uploaded, abandoned = for_the_worker(service), for_the_worker(service)
    leases = [take_lease(service, each.request, lease="always") for each in (uploaded, abandoned)]
    waiters = [
        Waiting(service, each.request, lease="if_no_worker") for each in (uploaded, abandoned)
    ]
    time.sleep(1)
    assert is_stored_by(service, uploaded, lease=leases[0])
    renew(service, abandoned.key, leases[1], release=True)
    assert [waiter.end()[0]["outcome"] for waiter in waiters] == ["joined", "compiled"]
    assert fetch(service, abandoned.key).final.writer.startswith("worker ")


def test_always_joins_a_job_that_is_queued(service):
    joined = for_the_worker(service)
    workers = service.running("worker")
    for worker in workers:
        worker.suspend()
    try:
        with ThreadPoolExecutor(3) as pool:
            first = pool.submit(ask, service, joined.request)
            time.sleep(0.5)
            second = pool.submit(ask, service, joined.request, lease="always")
            time.sleep(0.5)
            for worker in workers:
                worker.resume()
    finally:
        for worker in workers:
            worker.resume()
    assert [last_line(each.result())[0]["outcome"] for each in (first, second)] == [
        "compiled",
        "joined",
    ]


def test_a_source_request_waits_for_the_holder_of_its_second_stage(service, cold):
    source = source_request(cold(), toolchain=toolchain_of(service))
    made = CachedResult.from_bytes(last_line(ask(service, source))[1], key_of(source))
    built = Built(FRONTEND.next_request(source, made.intermediate), made.final)
    service.http.post("/v1/purges", json={"key": built.key}).raise_for_status()
    time.sleep(1.5)  # until the purge has been followed
    lease = take_lease(service, built.request, lease="always")
    with service.expect_runs(frontend=0, assembler=1):
        waiter = Waiting(service, source)
        assert is_stored_by(service, built, lease=lease)
        line, rest = waiter.end()
    assert line["outcome"] == "joined"
    assert CachedResult.from_bytes(rest, key_of(source)).final.writer == "owner"


def test_a_waiters_own_timeout_is_not_blamed_on_the_compiler(one):
    request = bytecode_request(b"\x7fTileIR\x00" + bytes(40))
    take_lease(one, request)
    assert Waiting(one, request, timeout=0.2).end()[0]["failure"]["kind"] == "unavailable"
