import hashlib
import re
import ssl

import httpx
import pytest
import trustme

import cukiln
from cukiln_core.protocol import ROLES
from cukiln_core.requests import key_of
from tests.support import warm
from tests.support.kernels import signature, stock
from tests.support.requests import last_line, source_request, toolchain_of
from tests.support.service import CUKILN, Service, wait_until


def token(folder, *words):
    command = [*CUKILN, "token", *words, "--data-dir", str(folder)]
    return warm.run(command)


def bearing(secret):
    return {"Authorization": f"Bearer {secret}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    secrets = {role: token(folder, "create", role, "--role", role).stdout.strip() for role in ROLES}
    with Service(folder, "--workers", "1", CUKILN_REQUIRE_TOKENS="1") as service:
        service.http.headers.update(bearing(secrets["compile"]))
        service.secrets = secrets
        yield service


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer cukiln_wrong", "Basic {admin}", "{admin}"])
def test_every_route_but_the_probes_needs_a_token(guarded, given):
    headers = {"Authorization": given.format(**guarded.secrets)}
    answers = {
        path: guarded.http.request(
            method, re.sub("{.*?}", "0" * 64, path), headers=headers
        ).status_code
        for path, methods in guarded.http.get("/openapi.json").json()["paths"].items()
        for method in methods
    }
    assert (answers.pop("/healthz"), answers.pop("/readyz")) == (200, 200)
    assert set(answers.values()) == {401}


def test_a_read_token_gets_hits_and_starts_no_job(guarded, new_client, cold, warnings_of):
    kernel = cold()

    def compile_as(role):
        client = new_client(guarded.url, CUKILN_TOKEN=guarded.secrets[role])
        result = client.compile(kernel, signature(), "sm_90")
        assert result.cubin == stock(kernel)
        return result.outcome

    with guarded.expect_runs(frontend=0, assembler=0):
        assert compile_as("read") == "fallback"
    [warning] = warnings_of()
    assert "needs a token with the role compile" in warning
    assert [compile_as("compile"), compile_as("read")] == ["compiled", "hit"]


def test_a_wrong_token_costs_one_warning_and_is_not_repeated(
    guarded, new_client, cold, warnings_of
):
    client = new_client(guarded.url, CUKILN_TOKEN="cukiln_mistyped")
    assert {client.compile(cold(), signature(), "sm_90").outcome for _ in "12"} == {"fallback"}
    [warning] = warnings_of()
    assert "unknown, expired or revoked" in warning
    assert "mistyped" not in warning + guarded.output
    strict = new_client(guarded.url, CUKILN_STRICT=1)
    with pytest.raises(cukiln.CacheError, match="unknown, expired or revoked"):
        strict.compile(cold(), signature(), "sm_90")


def test_only_an_admin_sees_stored_source(guarded, cold):
    request = source_request(cold(), toolchain=toolchain_of(guarded))
    assert (
        "outcome" in last_line(guarded.http.post("/v1/compile/source", json=request.to_json()))[0]
    )
    path = f"/v1/requests/{key_of(request)}"
    replies = [guarded.http.get(path, headers=bearing(guarded.secrets[role])) for role in ROLES]
    assert [reply.status_code for reply in replies] == [403, 403, 200]
    assert "def kernel" in replies[2].text
    # A failed replay's log could quote the source.
    assert guarded.http.post(f"{path}/replay", json={}).status_code == 403
    assert guarded.http.get("/v1/requests").status_code == 403


def test_a_server_without_tokens_shows_stored_source_as_it_exports_it(online, client, cold):
    key = client.compile(cold(), signature(), "sm_90").key
    assert "def kernel" in online.http.get(f"/v1/requests/{key}").text


def test_a_running_server_follows_creation_and_revocation(guarded):
    headers = bearing(token(guarded.data_dir, "create", "nightly").stdout.strip())
    wait_until(lambda: guarded.http.get("/v1/toolchains", headers=headers).status_code == 200, 10)
    assert "nightly  compile" in token(guarded.data_dir, "list").stdout
    assert token(guarded.data_dir, "revoke", "nightly").returncode == 0
    wait_until(lambda: guarded.http.get("/v1/toolchains", headers=headers).status_code == 401, 10)


def test_sql_holds_only_hashes(guarded):
    secret = guarded.secrets["admin"].encode()
    held = guarded.sql("SELECT sha256 FROM tokens WHERE name = 'admin'")
    assert held == [(hashlib.sha256(secret).hexdigest(),)]
    files = [path for path in guarded.data_dir.rglob("*") if path.is_file()]
    assert not any(secret in file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["create", "admin"], "already a token named admin"),
        (["create", "two words"], "a name is"),
        (["revoke", "nobody"], "no token has that name"),
    ],
)
def test_mistakes_are_named(guarded, words, said):
    ran = token(guarded.data_dir, *words)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert said in ran.stderr


def test_tls_serves_only_a_client_that_trusts_it(tmp_path, new_client, cold, warnings_of):
    authority, chain, trusted = trustme.CA(), tmp_path / "chain.pem", tmp_path / "trusted.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain)
    authority.cert_pem.write_to_path(trusted)
    with Service(tmp_path, "--workers", "1", "--tls-cert", str(chain)) as service:
        assert new_client(service.url).compile(cold(), signature(), "sm_90").outcome == "fallback"
        assert "CERTIFICATE_VERIFY_FAILED" in warnings_of()[0]
        client = new_client(service.url, SSL_CERT_FILE=trusted, CUKILN_STRICT=1)
        assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
        service.stop()
        service.start()  # the client's kept connection is now dead
        assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
        verify = ssl.create_default_context(cafile=trusted)
        assert httpx.get(f"{service.url}/readyz", verify=verify).status_code == 200
