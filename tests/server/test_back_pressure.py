import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cukiln_core.requests import key_of
from tests.support.assemblers import wrapper
from tests.support.kernels import signature, stock
from tests.support.network import Relay
from tests.support.requests import source_request, toolchain_of
from tests.support.service import Service, wait_until

LIMIT = 6


@pytest.fixture(scope="module")
def slow_assembler(tmp_path_factory):
    """Is slow while a file named `slow` is beside it."""
    folder = tmp_path_factory.mktemp("slow")
    return wrapper(folder / "tileiras", f"[ -e '{folder}/slow' ] && sleep 1.5")


@pytest.fixture
def slowly(slow_assembler):
    (switch := Path(slow_assembler).with_name("slow")).touch()
    yield
    switch.unlink()


@pytest.fixture(scope="module")
def small(tmp_path_factory, slow_assembler):
    flags = "--workers", "1", "--queue-limit", str(LIMIT)
    folder = tmp_path_factory.mktemp("small")
    with Service(folder, *flags, CUTILE_TILEIRAS_PATH=slow_assembler) as service:
        yield service


@pytest.fixture
def requests(small, cold):
    return lambda count: [
        source_request(cold(), toolchain=toolchain_of(small)) for _ in range(count)
    ]


@contextlib.contextmanager
def stalled(service):
    """No job ends meanwhile. Shorter than a lease, so the worker still counts as alive."""
    [worker] = service.running("worker")
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def hand_in(service, request, priority="launch"):
    path = f"/v1/compile/source?priority={priority}"
    with service.http.stream("POST", path, json=request.to_json()) as response:
        return response


def finishing_order(service, requests):
    keys = [key_of(request) for request in requests]
    query = "SELECT key FROM requests ORDER BY created_at"
    wait_until(lambda: {key for (key,) in service.sql(query)} >= set(keys), 120)
    return [keys.index(key) for (key,) in service.sql(query) if key in keys]


def test_a_full_queue_refuses_prewarming_first_and_can_still_be_joined(small, requests):
    sent = requests(LIMIT + 1)
    with stalled(small):
        prewarming = [hand_in(small, r, "prewarm").status_code for r in sent[:4]]
        launches = [hand_in(small, r) for r in (*sent[3:], sent[0])]
    assert prewarming == [200, 200, 200, 429]
    assert [response.status_code for response in launches] == [200, 200, 200, 429, 200]
    assert launches[3].headers["Retry-After"] == "1"
    assert len(finishing_order(small, sent[:LIMIT])) == LIMIT


@pytest.mark.parametrize("launch", ["new", "joins"])
def test_a_launch_passes_prewarming(small, requests, slowly, launch):
    sent = requests(4 if launch == "new" else 3)
    with stalled(small):
        for request in sent[:3]:
            hand_in(small, request, "prewarm")
        hand_in(small, sent[-1])
    # One prewarming job may be running already.
    assert len(sent) - 1 in finishing_order(small, sent)[:2]


def test_the_client_comes_back_when_told_to(
    small, requests, new_client, cold, slow_assembler, monkeypatch, warnings_of
):
    sent, kernels = requests(LIMIT), [cold(), cold()]
    with Relay(small.port) as relay, ThreadPoolExecutor(1) as pool:
        client = new_client(relay.url, CUTILE_TILEIRAS_PATH=slow_assembler, CUKILN_WAIT_SECONDS=60)
        client.compile(kernels[0], signature(), "sm_90")
        relay.requests.clear()
        with stalled(small):
            for request in sent:
                hand_in(small, request)
            result = pool.submit(client.compile, kernels[1], signature(), "sm_90")
            wait_until(lambda: "".join(relay.paths()).count("/v1/compile/source") >= 2)
        assert (result.result().outcome, warnings_of()) == ("compiled", [])
        finishing_order(small, sent)

        client = new_client(relay.url, CUTILE_TILEIRAS_PATH=slow_assembler, CUKILN_WAIT_SECONDS=0.5)
        sent, kernel = requests(LIMIT), cold()
        with stalled(small):
            for request in sent:
                hand_in(small, request)
            assert client.compile(kernel, signature(), "sm_90").outcome == "fallback"
        assert "no room" in warnings_of()[0]
        finishing_order(small, sent)


def test_sigterm_lets_waiting_clients_finish(tmp_path, new_client, cold):
    assembler, kernel = wrapper(tmp_path / "tileiras", "sleep 4"), cold()
    expected = stock(kernel)
    with (
        Service(tmp_path / "data", "--workers", "1", CUTILE_TILEIRAS_PATH=assembler) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        client = new_client(service.url, CUTILE_TILEIRAS_PATH=assembler, CUKILN_STRICT=1)
        result = pool.submit(client.compile, kernel, signature(), "sm_90")
        wait_until(lambda: service.running("sleep"))
        assert service.stop(signal.SIGTERM) == 0
        assert (result.result().outcome, result.result().cubin) == ("compiled", expected)
