import base64
import json
import socket

import pytest

from cukiln_core.limits import MAX_REQUEST_BYTES, MAX_VALUE_DEPTH
from cukiln_core.requests import key_of
from tests.support.kernels import filling, load
from tests.support.requests import last_line, source_request, toolchain_of

pytestmark = pytest.mark.quick

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def good(service, tmp_path_factory):
    kernel = load(tmp_path_factory.mktemp("api") / "k.py", filling()).kernel
    return source_request(kernel, toolchain=toolchain_of(service))


def nested(depth):
    return {"tuple": [nested(depth - 1)]} if depth else 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target": "sm_99"}, "unknown target sm_99: the assembler has sm_80"),
        ({"target": "sm_90 -o /etc/x"}, "target: String should match"),
        ({"mode": "O3+debug"}, "mode: the mode must be one of"),
        ({"mode": {"level": 3, "device_debug": True}}, "mode: Input should be a valid string"),
        ({"memcheck": "no"}, "memcheck: Input should be a valid boolean"),
        ({"key": "0" * 64}, "key: Extra inputs are not permitted"),
        ({"cubin": "AAAA"}, "cubin: Extra inputs are not permitted"),
        ({"functions": []}, "functions: List should have at least 1 item"),
        ({"hints": {"pickle": "gASV"}}, "hints: not a tagged value"),
        ({"hints": 1.5}, "hints: not a tagged value"),
        ({"hints": nested(MAX_VALUE_DEPTH + 1)}, "nested at most 32 deep"),
        ({"locations": None}, "locations must be null without line info"),
    ],
)
def test_a_malformed_request_gets_a_422_that_names_the_cause(service, good, change, cause):
    with service.expect_runs(frontend=0, assembler=0):
        response = service.http.post("/v1/compile/source", json=good.to_json() | change)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "Invalid JSON"),
        (b"\xff\xfe", "Invalid JSON"),
        (b"[]", "should be an object"),
        (b"{}", "assembler: Field required"),
        (b'{"hints":' + b"[" * 100_000, "nested at most 32 deep"),
    ],
)
def test_a_body_that_is_no_request_gets_a_422(service, body, cause):
    response = service.http.post("/v1/compile/source", content=body, headers=JSON)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


@pytest.mark.parametrize(("bytecode", "cause"), [("%%%", "not base64"), ("AAAA", "not Tile IR")])
def test_what_is_not_bytecode_gets_a_422(service, good, bytecode, cause):
    body = good.assembly.to_json() | {"bytecode": bytecode}
    response = service.http.post("/v1/compile/bytecode", json=body)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_bad_bytecode_fails_in_the_assembler_and_is_not_stored(service, good):
    bytecode = base64.b64encode(b"\x7fTileIR\x00nonsense").decode()
    before = sorted(service.stored_cubins())
    response = service.http.post(
        "/v1/compile/bytecode", json=good.assembly.to_json() | {"bytecode": bytecode}
    )
    assert last_line(response)[0]["failure"]["kind"] == "assembler"
    assert sorted(service.stored_cubins()) == before


def test_an_oversized_request_is_refused_before_it_is_sent(service):
    head = (
        "POST /v1/compile/source HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    )
    with socket.create_connection(("127.0.0.1", int(service.port)), timeout=10) as connection:
        connection.sendall(f"{head}Content-Length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_the_size_limit_is_exact_also_without_a_stated_length(service, good):
    body = json.dumps(good.to_json()).encode().ljust(MAX_REQUEST_BYTES)
    under, over = (
        service.http.post("/v1/compile/source", content=iter([body, extra]), headers=JSON)
        for extra in (b"", b" ")
    )
    assert "outcome" in last_line(under)[0]
    assert (over.status_code, over.json()["detail"]) == (
        413,
        "the request is over the limit of 8 MiB",
    )


def test_the_server_computes_the_key_whatever_the_jsons_layout(service, good):
    body = json.dumps(dict(reversed(good.to_json().items())), indent=3)
    last_line(service.http.post("/v1/compile/source", content=body, headers=JSON))
    assert service.http.get(f"/v1/entries/{key_of(good)}").status_code == 200


def test_no_route_takes_a_cubin(service, good):
    for method in ("PUT", "POST", "PATCH"):
        assert service.http.request(method, f"/v1/entries/{key_of(good)}").status_code == 405


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        ({"assembler": "f" * 64}, "the assembler ffffffffffff"),
        ({"frontend": "0.1"}, "cuda-tile 0.1"),
    ],
)
def test_a_toolchain_that_no_worker_has_is_named_at_once(service, good, change, missing):
    response = service.http.post("/v1/compile/source", json=good.to_json() | change)
    assert (response.status_code, missing in response.json()["detail"]) == (503, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        (JSON | {"Origin": "https://pages.example"}, 403),
        (JSON | {"Origin": "null"}, 403),
        (JSON | {"Origin": "http://127.0.0.1:1"}, 403),
        (JSON | {"Sec-Fetch-Site": "cross-site"}, 403),
        (JSON | {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        (JSON | {"Host": "127.0.0.1.example"}, 403),
        (JSON | {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
    ],
)
def test_what_a_web_page_could_forge_is_refused(service, good, headers, status):
    body = json.dumps(good.to_json())
    response = service.http.post("/v1/compile/source", content=body, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("path", ["/v1/entries/xyz", "/v1/compile/source?timeout=nan"])
def test_a_bad_parameter_is_named_in_one_line(service, path):
    response = service.http.request("POST" if "?" in path else "GET", path, json={})
    assert response.status_code == 422
    assert response.json()["detail"].startswith(("path.key:", "query.timeout:"))


def test_every_reference_in_the_openapi_text_resolves(service):
    import re

    response = service.http.get("/openapi.json")
    referred = set(re.findall(r"#/components/schemas/(\w+)", response.text))
    assert (
        {"SourceBody", "Function", "Stats"}
        <= referred
        <= set(response.json()["components"]["schemas"])
    )
