"""A default server is its owner's alone, and a client with no token uses only its own user's."""

import contextlib
import os
import re
import signal
import socket
import stat

import psutil
import pytest

import cukiln
from cukiln._transport.http import Http
from cukiln_core.errors import CacheError
from tests.client.test_http import SIZED, Scripted, redirecting
from tests.server.test_tokens import bearing, token
from tests.stories.test_ci import command
from tests.support.kernels import filling, signature, stock
from tests.support.network import Relay
from tests.support.service import CUKILN, Service, wait_until
from tests.support.users import NOBODY, http_of, listener_of, received_by, relay_of

REASON = "another user's server"


def status_of(connection, path, method="GET", headers=None):
    connection.request(method, path, headers=headers or {})
    with connection.getresponse() as reply:
        reply.read()
        return reply.status


def get(url, secret=None):
    http = Http(url, secret)
    with contextlib.closing(http), http.request("/healthz") as reply:
        return reply.status


def url_of(listener, host="127.0.0.1"):
    return f"http://{host}:{listener.getsockname()[1]}"


@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_another_user_gets_only_the_health_checks(online, client, cold, host):
    key = client.compile(cold(), signature(), "sm_90").key
    routes = [
        (method.upper(), re.sub("{.*?}", key, path))
        for path, methods in online.http.get("/openapi.json").json()["paths"].items()
        for method in methods
    ]
    unlisted = ("/", "/static/main.js", "/openapi.json", "/v1/stats/", "/healthz/../v1/stats")
    routes += [("GET", path) for path in unlisted]
    with http_of(NOBODY, online.port, host) as other:
        answers = {route: status_of(other, route[1], route[0]) for route in routes}
    assert (answers.pop(("GET", "/healthz")), answers.pop(("GET", "/readyz"))) == (200, 200)
    assert set(answers.values()) == {403}
    with http_of(os.geteuid(), online.port, host) as owner:
        assert status_of(owner, f"/v1/entries/{key}") == status_of(owner, "/") == 200


def test_a_request_whose_sender_has_gone_is_not_taken_for_roots(tmp_path):
    with Service(tmp_path, "--workers", "0", CUKILN_LOG_LEVEL="info") as service:
        service.process.send_signal(signal.SIGSTOP)  # until the socket has been closed
        try:
            with http_of(NOBODY, service.port) as other:
                other.request("GET", "/v1/stats")
        finally:
            service.process.send_signal(signal.SIGCONT)
        assert wait_until(lambda: re.search(r"GET '/v1/stats' (\d+)", service.output))[1] == "403"


def test_sharing_takes_require_tokens_and_files_stay_private(tmp_path):
    def readable_by_others():
        kept = [path for path in folder.iterdir() if path.name != "serve.log"]
        return [path.name for path in kept if path.stat().st_mode & 0o077]

    (folder := tmp_path / "data").mkdir(mode=0o755)
    secret = token(folder, "create", "colleague").stdout.strip()
    assert readable_by_others() == []
    # A data directory may hold files that others can read.
    (folder / "store").mkdir(mode=0o755)
    (folder / "cukiln.sqlite").chmod(0o644)
    with Service(folder, "--workers", "0") as private:
        with http_of(NOBODY, private.port) as other:
            assert status_of(other, "/v1/stats", headers=bearing(secret)) == 403
        assert private.http.get("/v1/stats").status_code == 200
        assert readable_by_others() == []
    assert (folder / "entries.rdb").exists() and readable_by_others() == []
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755

    with (
        Service(folder, "--workers", "0", "--require-tokens") as shared,
        http_of(NOBODY, shared.port) as other,
    ):
        assert status_of(other, "/v1/stats") == 401
        assert status_of(other, "/v1/stats", headers=bearing(secret)) == 200
        token(folder, "revoke", "colleague")
        wait_until(lambda: status_of(other, "/v1/stats", headers=bearing(secret)) == 401)
        assert status_of(other, "/v1/stats") == shared.http.get("/v1/stats").status_code == 401


def test_the_default_local_cache_is_private_and_a_named_one_is_not(tmp_path, new_client, cold):
    def mode_of_entries(folder, **variables):
        (folder / "files").mkdir(mode=0o755, parents=True)
        new_client("off", **variables).compile(cold(), signature(), "sm_90")
        return stat.S_IMODE((folder / "files").stat().st_mode)

    default, named = tmp_path / "cukiln", tmp_path / "named"
    assert mode_of_entries(default, CUKILN_CACHE_DIR="", XDG_CACHE_HOME=tmp_path) == 0o700
    assert mode_of_entries(named, CUKILN_CACHE_DIR=named) == 0o755


def test_a_program_compiles_locally_with_one_warning(service, new_client, cold, warnings_of):
    with relay_of(NOBODY, service.port) as theirs:
        client = new_client(theirs.url)
        for kernel in (cold(), cold()):
            result = client.compile(kernel, signature(), "sm_90")
            assert (result.outcome, result.reason) == ("fallback", REASON)
            assert result.cubin == stock(kernel, signature())
        client.close()
        [warning] = warnings_of()
        assert "belongs to nobody (uid 65534)" in warning
        with pytest.raises(cukiln.CacheError, match=REASON):
            new_client(theirs.url, CUKILN_STRICT=1).compile(cold(), signature(), "sm_90")
        assert theirs.requests == []


def test_a_client_with_a_token_is_left_to_the_server(service, new_client, cold, warnings_of):
    """Compose's port belongs to root, so a token must be let through to another user."""
    with relay_of(NOBODY, service.port) as theirs:
        assert get(theirs.url, "cukiln_any") == 200
        client = new_client(theirs.url, CUKILN_TOKEN="cukiln_any")
        result = client.compile(cold(), signature(), "sm_90")
        assert (result.outcome, result.reason) == ("fallback", "request refused")
        client.close()
        [warning] = warnings_of()
        assert "belongs to another user" in warning and "--require-tokens" in warning


def test_the_commands_send_nothing_and_name_the_cause(service, write, monkeypatch):
    kernel = write(filling()).__file__
    code = f"from tests.support.kernels import *; launch_compile(load({kernel!r}).kernel)"
    with relay_of(NOBODY, service.port) as theirs:
        monkeypatch.setenv("CUKILN_URL", theirs.url)
        ran = command("run", "--", CUKILN[0], "-c", code)
        assert (ran.returncode, f"1 left the fast path: {REASON}" in ran.stderr) == (0, True)
        stats, doctor = command("stats"), command("doctor")
        assert (stats.returncode, doctor.returncode) == (1, 1)
        assert REASON in stats.stderr
        assert re.search("FIX +server .* belongs to nobody", doctor.stdout)
        serve = command("serve", "--port", theirs.server_address[1])
        assert (serve.returncode, "belongs to nobody" in serve.stderr) == (2, True)
        assert theirs.requests == []


@pytest.mark.parametrize(
    ("bound", "host"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "localhost"),
        ("127.0.0.1", "0.0.0.0"),
        ("127.0.0.1", "[::ffff:127.0.0.1]"),
        ("0.0.0.0", "127.0.0.2"),
        ("::1", "[::1]"),
        ("::", "127.0.0.1"),
    ],
)
@pytest.mark.parametrize("by_proxy", [False, True])
def test_no_name_of_this_machine_leads_to_another_user(monkeypatch, bound, host, by_proxy):
    with listener_of(NOBODY, bound) as theirs, Scripted(SIZED) as proxy:
        if by_proxy:
            monkeypatch.setenv("http_proxy", proxy.url)
        with pytest.raises(CacheError, match=REASON):
            get(url_of(theirs, host))
        assert not any(received_by(theirs)) and proxy.heads == []


def test_nor_does_the_address_of_any_interface():
    interfaces = psutil.net_if_addrs().values()
    hosts = [each.address for some in interfaces for each in some if each.family == socket.AF_INET]
    with listener_of(NOBODY, "0.0.0.0") as theirs:
        for host in hosts:
            with pytest.raises(CacheError, match=REASON):
                get(url_of(theirs, host))
        assert set(received_by(theirs)) == {b""}


def test_nor_does_a_redirect_or_another_users_proxy(monkeypatch):
    with listener_of(NOBODY) as theirs, redirecting(307, url_of(theirs)) as ours:
        with pytest.raises(CacheError, match=REASON):
            get(ours.url, "a token that is left behind")
        monkeypatch.setenv("http_proxy", url_of(theirs))
        with pytest.raises(CacheError, match=REASON):
            get(ours.url)
        assert received_by(theirs) == [b"", b""]


def test_a_port_that_changes_hands_is_checked_again(monkeypatch):
    monkeypatch.setattr(Scripted, "allow_reuse_address", True)
    with Scripted(SIZED, hangs_up=True) as ours:
        http = Http(ours.url, None)
        with http.request("/healthz") as reply:
            reply.read_rest(100)
    with contextlib.closing(http), listener_of(NOBODY, port=ours.server_address[1]) as theirs:
        with pytest.raises(CacheError, match=REASON), http.request("/healthz"):
            pass
        assert received_by(theirs) == [b""]


def test_a_launch_finds_its_own_server_at_the_other_address_of_a_name(monkeypatch):
    with Scripted(SIZED) as ours, listener_of(NOBODY, "::1", ours.server_address[1]) as theirs:
        port, resolve = ours.server_address[1], socket.getaddrinfo
        both = [resolve(host, port, type=socket.SOCK_STREAM)[0] for host in ("::1", "127.0.0.1")]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: both)
        assert get(f"http://localhost:{port}") == 200
        assert received_by(theirs) == [b""]


def test_the_owners_tunnel_needs_no_token(service, new_client, cold):
    with Relay(service.port) as tunnel:
        client = new_client(tunnel.url, CUKILN_STRICT=1)
        assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
        assert command("stats", "--url", tunnel.url).returncode == 0
