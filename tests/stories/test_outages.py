"""The server is away, misbehaves, or sits behind a proxy."""

import base64

import pytest

import cukiln
from tests.support import programs
from tests.support.assemblers import wrapper
from tests.support.kernels import export, filling, signature, stock
from tests.support.network import Relay, unused_url
from tests.support.service import Service, wait_until

FAULTS = ["refuse", "stall", "cut", "corrupt", "garbage", "gateway"]


@pytest.fixture
def relay(service):
    with Relay(service.port) as running:
        yield running


@pytest.mark.parametrize("fault", FAULTS)
def test_an_outage_costs_one_warning_and_one_wait(relay, new_client, cold, warnings_of, fault):
    client, kernels = new_client(relay.url), [cold() for _ in range(3)]
    assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"

    relay.fault = fault
    results = [client.compile(kernels[0], signature(), "sm_90")]
    relay.requests.clear()
    results += [client.compile(kernel, signature(), "sm_90") for kernel in kernels[1:]]
    assert set(relay.paths()) <= {"/healthz"}
    assert [(r.outcome, r.cubin) for r in results] == [("fallback", stock(k)) for k in kernels]

    relay.fault = None
    wait_until(lambda: client.compile(cold(), signature(), "sm_90").outcome == "compiled")
    assert len(warnings_of()) == 1


@pytest.mark.parametrize("fault", ["refuse", "cut", "garbage"])
def test_strict_mode_raises_instead(relay, new_client, cold, fault):
    relay.fault = fault
    with pytest.raises(cukiln.CacheError):
        new_client(relay.url, CUKILN_STRICT=1).compile(cold(), signature(), "sm_90")


def test_local_entries_serve_while_the_server_is_away(relay, new_client, cold, an_hour_passes):
    kernel = cold()
    new_client(relay.url, CUKILN_STRICT=1).compile(kernel, signature(), "sm_90")
    relay.fault = "refuse"
    an_hour_passes()
    with cukiln.Client(relay.url) as later:
        result = later.compile(kernel, signature(), "sm_90")
    assert (result.outcome, result.route) == ("local_hit", "source")


@pytest.mark.quick
def test_a_fallback_is_kept_under_its_bytecode_key(new_client, cold):
    client, kernel = new_client(), cold()
    results = [client.compile(kernel, signature(), "sm_90") for _ in range(2)]
    assert [(r.outcome, r.route) for r in results] == [
        ("fallback", "bytecode"),
        ("local_hit", "bytecode"),
    ]


@pytest.mark.quick
def test_a_warning_is_no_failure_even_with_warnings_as_errors(new_client, cold, warnings_of):
    assert new_client().compile(cold(), signature(), "sm_90").outcome == "fallback"
    [warning] = warnings_of()
    assert warning.startswith("cuKiln: server away: http://127.0.0.1:")


def test_a_server_with_no_worker_is_not_waited_for(tmp_path, new_client, cold, no_uploads):
    with Service(tmp_path, "--workers", "0") as service:
        assert service.http.get("/healthz").status_code == 200
        result = new_client(service.url, CUKILN_UPLOAD=0).compile(cold(), signature(), "sm_90")
    assert (result.outcome, result.reason) == ("fallback", "no worker")


@pytest.mark.quick
def test_http_proxy_is_honoured(service, relay, new_client, cold):
    """Nothing listens at the URL itself."""
    url, proxy = unused_url(), relay.url.replace("//", "//me:p%40ss@")
    client = new_client(url, HTTP_PROXY=proxy, NO_PROXY="example.invalid", CUKILN_STRICT=1)
    assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
    assert all(path.startswith(f"{url}/v1/") for path in relay.paths())
    assert all(base64.b64encode(b"me:p@ss") in request for request in relay.requests)


def test_no_proxy_is_honoured(service, relay, new_client, cold):
    client = new_client(service.url, HTTP_PROXY=relay.url, NO_PROXY="other,127.0.0.1")
    assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
    assert relay.requests == []


def test_a_proxy_that_is_no_url_is_an_outage(new_client, cold, warnings_of):
    client = new_client(HTTP_PROXY="http://me:secret@127.0.0.1:port")
    assert client.compile(cold(), signature(), "sm_90").outcome == "fallback"
    assert warnings_of() == ["cuKiln: server away: http_proxy is not a URL; compiling locally"]


def test_a_thread_that_outlives_the_main_one_can_compile(write):
    code = f"""
        import threading
        def late():
            threading.main_thread().join()
            kernel = load({write(filling()).__file__!r}).kernel
            report(cukiln.Client().compile(kernel, signature(), "sm_90"))
        threading.Thread(target=late).start()
    """
    [result] = programs.reports(programs.start(code, CUKILN_CACHE_DIR="off"))
    assert result["outcome"] == "fallback"


def test_exporting_bytecode_needs_no_server_and_no_assembler(cold, monkeypatch):
    kernel, wanted = cold(), {"output_format": "tileir_bytecode", "bytecode_version": "13.3"}
    expected = export(kernel, **wanted)
    monkeypatch.setenv("CUKILN_STRICT", "1")
    monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    cukiln.install()
    assert export(kernel, **wanted) == expected


def test_a_client_with_no_assembler_follows_the_farm_to_a_new_one(
    service, relay, new_client, cold, tmp_path, monkeypatch
):
    monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    client = new_client(relay.url)
    client.compile(cold(), signature(), "sm_90")
    client.close()
    assembler = wrapper(tmp_path / "tileiras", ":")
    with Service(tmp_path / "data", "--workers", "1", CUTILE_TILEIRAS_PATH=assembler) as upgraded:
        relay.upstream = ("127.0.0.1", int(upgraded.port))
        with cukiln.Client(relay.url) as later:
            assert later.compile(cold(), signature(), "sm_90").outcome == "compiled"
