"""A new machine gets what earlier runs of its program used, in one request."""

import json
import random
import subprocess

import pytest

from cukiln._transport.api import Api
from cukiln._transport.http import Http
from cukiln_core import limits
from cukiln_core.jobs import entry_name
from tests.support.entries import cubin_entry
from tests.support.kernels import HEADER, new_number, signature, stock
from tests.support.network import Relay
from tests.support.service import CUKILN, Service


@pytest.fixture
def new_kernels(write):
    def make(count=3):
        names = [f"kernel_{new_number()}" for _ in range(count)]
        body = "(x):\n    ct.store(x, (0,), ct.zeros((16,), ct.float32))\n"
        module = write(HEADER + "".join(f"@ct.kernel\ndef {name}{body}" for name in names))
        return [getattr(module, name) for name in names]

    return make


@pytest.fixture
def relay(online):
    with Relay(online.port) as running:
        running.slow_path = b"/v1/toolchains"  # so that the prefetch is surely there first
        yield running


def run(client, kernels, target="sm_90"):
    with client:
        return [client.compile(kernel, signature(), target) for kernel in kernels]


def lookups(relay):
    return [path.rpartition("/")[2] for path in relay.paths() if path.startswith("/v1/entries")]


def sent_keys(url, relay, token=None, job="", **changes):
    """What the server sends for the latest prefetch that went through the relay."""
    latest = [each for each in relay.requests if b"/v1/prefetch" in each][-1]
    api = Api(Http(url, token, job))
    parts = [*api.prefetch(json.loads(latest.partition(b"\r\n\r\n")[2]) | changes)]
    api.close()
    return [key for part in parts for key in part.results]


@pytest.mark.quick
def test_a_new_machine_looks_nothing_up_and_only_what_it_uses_is_counted(
    online, relay, new_client, new_kernels, new_cache
):
    run(new_client(), kernels := new_kernels())
    before, cache = online.stats()["outcomes"], new_cache()
    results = run(new_client(relay.url, CUKILN_CACHE_DIR=cache), kernels[:2])
    assert [(each.outcome, each.cubin) for each in results] == [
        ("hit", stock(kernel)) for kernel in kernels[:2]
    ]
    assert (lookups(relay), relay.paths().count("/v1/prefetch")) == ([], 1)
    assert online.stats()["outcomes"] == before | {"hit": before["hit"] + 2}
    assert sum(file.read_bytes().startswith(b"KILN") for file in cache.glob("files/*/*")) == 4


def test_what_the_local_cache_has_is_left_out(online, relay, new_client, new_kernels, new_cache):
    kernels = new_kernels()
    keys = [each.key for each in run(new_client(), kernels)]
    run(new_client(CUKILN_CACHE_DIR=(cache := new_cache())), kernels[:1])
    run(new_client(relay.url, CUKILN_CACHE_DIR=cache), kernels)
    assert sent_keys(online.url, relay) == keys[1:]
    relay.requests.clear()
    run(new_client(relay.url, CUKILN_CACHE_DIR=cache), kernels)
    assert relay.paths() == ["/v1/reports"]


def test_another_program_or_target_gets_nothing_and_a_job_label_joins_programs(
    online, relay, new_client, new_kernels, tmp_path
):
    first, second = new_kernels(2), new_kernels(1)
    keys = [each.key for each in run(new_client(CUKILN_JOB=tmp_path.name), first)]
    [other] = run(new_client(relay.url, CUKILN_JOB=""), second)
    assert sent_keys(online.url, relay) == [other.key]
    assert sent_keys(online.url, relay, job=tmp_path.name) == keys
    assert sent_keys(online.url, relay, job="a label that is new") == [other.key]
    assert sent_keys(online.url, relay, variant="sm_100 O3+line") == []


def test_a_token_learns_nothing_of_anothers_kernels(tmp_path, new_client, new_kernels):
    create = [*CUKILN, "token", "create", f"--data-dir={tmp_path}"]
    ours, theirs = (subprocess.check_output([*create, n], text=True).strip() for n in "ab")
    with (
        Service(tmp_path, "--workers=1", "--require-tokens") as service,
        Relay(service.port) as relay,
    ):
        results = run(new_client(relay.url, CUKILN_TOKEN=ours, CUKILN_JOB="ci"), new_kernels(2))
        for job in ("ci", ""):
            assert sent_keys(service.url, relay, ours, job) == [each.key for each in results]
            assert sent_keys(service.url, relay, theirs, job) == []


def test_it_can_be_turned_off(online, relay, new_client, new_kernels):
    kernels = new_kernels(2)
    keys = [each.key for each in run(new_client(), kernels)]
    run(new_client(relay.url, CUKILN_PREFETCH=0), kernels)
    assert lookups(relay) == keys
    assert not {"/v1/prefetch", "/v1/reports"} & set(relay.paths())


@pytest.mark.parametrize("fault", ["stalled_path", "refused_path"])
def test_a_prefetch_that_fails_holds_up_nothing(
    relay, new_client, new_kernels, warnings_of, fault, monkeypatch
):
    kernels = new_kernels(2)
    keys = [each.key for each in run(new_client(), kernels)]
    setattr(relay, fault, b"/v1/prefetch")
    results = run(new_client(relay.url, CUKILN_STRICT=0), kernels)
    assert [(each.outcome, each.reason) for each in results] == [("hit", None)] * 2
    assert (lookups(relay), warnings_of()) == (keys, [])


def test_a_damaged_or_expired_entry_is_looked_up_again(
    relay, new_client, new_kernels, an_hour_passes
):
    first, damaged, _, expired = kernels = new_kernels(4)
    keys = [each.key for each in run(new_client(), kernels)]
    # The reply lists its keys first, so the third kernel's entry arrives as the second's.
    relay.edit_reply = lambda reply: reply.replace(keys[2].encode(), keys[1].encode(), 1)
    with new_client(relay.url) as client:
        client.compile(first, signature(), "sm_90")
        relay.edit_reply = None
        assert client.compile(damaged, signature(), "sm_90").cubin == stock(damaged)
        an_hour_passes()
        client.compile(expired, signature(), "sm_90")
    assert lookups(relay) == [keys[1], keys[3]]


def report(service, keys, program):
    used = {"program": program, "variant": "", "entry_keys": keys, "tuning_keys": []}
    body = {"outcomes": {}, "reasons": {}, "working_set": used}
    return service.http.post("/v1/reports", json=body)


def test_a_run_of_ten_thousand_kernels_stays_within_the_bounds(tmp_path):
    keys, program = [f"{n:08x}" * 8 for n in range(limits.MAX_LISTED + 1)], "a" * 64
    cubin = random.Random(0).randbytes(10_000)
    with Service(tmp_path, "--workers=0") as service, service.redis() as redis:
        redis.mset({entry_name(key): cubin_entry(key, cubin) for key in keys})
        assert report(service, keys, program).status_code == 422
        report(service, keys[:-1], program).raise_for_status()
        api, held = Api(Http(service.url, None)), ""
        for has_more in (True, False):
            parts = [*api.prefetch({"program": program, "variant": "", "held": held})]
            results = {key: result for part in parts for key, result in part.results.items()}
            assert sum(map(len, results.values())) <= limits.MAX_PREFETCH_BYTES
            assert parts[-1].has_more == has_more
            held += "".join(key[:8] for key in results)
        api.close()
    assert held == "".join(key[:8] for key in keys[:-1])


def test_a_program_keeps_its_four_latest_different_sets(online):
    program, keys = f"{new_number():064x}", [f"{n:064x}" for n in range(8)]

    def kept():
        query = "SELECT entry_keys FROM working_sets WHERE program = ? ORDER BY used_at"
        return [row[0].hex(" ", 32).split() for row in online.sql(query, program)]

    for used in (keys[:1], keys[:3], keys[:2]):  # it grows, and then a run is cut short
        report(online, used, program).raise_for_status()
        kept()
    assert kept() == [keys[:3]]
    for key in keys[3:]:
        report(online, [key], program).raise_for_status()
        kept()
    assert kept() == [[key] for key in keys[4:]]
