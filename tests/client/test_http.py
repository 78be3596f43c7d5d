"""The client's HTTP, against a server that says exactly what each test tells it to."""

import base64
import contextlib
import select
import socket
import socketserver
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from cukiln._transport.http import Http
from cukiln_core.errors import CacheError
from tests.support import programs

TLS_HANDSHAKE = b"\x16"
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 7\r\n\r\none\ntwo"
CHUNKED = OK + b"Transfer-Encoding: Chunked\r\n\r\n"
WHOLE = {
    "sized": (SIZED, 1),
    "chunked": (CHUNKED + b"2;x=y\r\non\r\n05\r\ne\ntwo\r\n0\r\nTrailer: t\r\n\r\n", 1),
    "after an interim reply": (b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + SIZED, 1),
    "closing": (SIZED.replace(OK, OK + b"Connection: close\r\n"), 2),
    "old": (SIZED.replace(b"1.1", b"1.0"), 2),
    "bare newlines": (SIZED.replace(b"\r", b""), 1),
}
BROKEN = {
    "nothing": b"",
    "not HTTP": b"SSH-2.0-OpenSSH\r\n",
    "cut head": OK + b"Content-Le",
    "cut body": SIZED[:-1],
    "no last chunk": CHUNKED + b"2\r\non\r\n",
    "long chunk": CHUNKED + b"1\r\non\r\n0\r\n\r\n",
    "negative size": OK + b"Content-Length: -1\r\n\r\n",
    "size in words": CHUNKED + b"two\r\n",
    "endless head": OK + b"A: b\r\n" * 50_000 + b"\r\n",
    "too long": OK + b"Content-Length: 101\r\n\r\n" + b"x" * 101,
}


class Scripted(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, reply, hangs_up=False, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.reply, self.hangs_up, self.tls = reply, hangs_up, tls
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.connections, self.heads = 0, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        server, connection = self.server, self.request
        server.connections += 1
        with contextlib.suppress(OSError), contextlib.ExitStack() as exits:
            if server.tls and connection.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
                connection = exits.enter_context(server.tls.wrap_socket(connection, True))
            while head := connection.recv(1 << 16):
                server.heads.append(head.decode("latin-1"))
                if head.startswith(b"CONNECT") and server.tls:
                    connection.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
                    connection = exits.enter_context(server.tls.wrap_socket(connection, True))
                    continue
                connection.sendall(server.reply)
                if server.hangs_up:
                    break


@pytest.fixture
def context(monkeypatch, tmp_path):
    """It is a server's TLS context, whose certificate the client trusts."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("cukiln.invalid", "127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


def get(url, times=1, body=None):
    with contextlib.closing(Http(url, "secret")) as http:
        bodies = []
        for _ in range(times):
            with http.request("/path", body) as reply:
                bodies.append((reply.read_line(100), reply.read_rest(100)))
        return bodies


@pytest.mark.parametrize(("reply", "connections"), WHOLE.values(), ids=WHOLE)
@pytest.mark.quick
def test_each_framing_is_read_and_a_connection_is_kept_if_it_may_be(reply, connections):
    with Scripted(reply) as server:
        assert get(server.url, 2) == [(b"one", b"two")] * 2
        assert server.connections == connections


@pytest.mark.parametrize("reply", [SIZED, OK + b"\r\none\ntwo"], ids=["unannounced", "unsized"])
def test_a_server_may_hang_up_after_each_reply(reply):
    with Scripted(reply, hangs_up=True) as server:
        assert get(server.url, times=3) == [(b"one", b"two")] * 3


@pytest.mark.parametrize("reply", BROKEN.values(), ids=BROKEN)
@pytest.mark.quick
def test_a_broken_reply_is_a_fault_of_the_cache(reply):
    with Scripted(reply, hangs_up=True) as server, pytest.raises(CacheError, match="server away"):
        get(server.url)


@pytest.mark.quick
def test_another_kind_of_server_is_named_at_once():
    with Scripted(BROKEN["not HTTP"]) as server, pytest.raises(CacheError, match="is not HTTP"):
        get(server.url)


@pytest.mark.quick
def test_a_connection_that_holds_more_than_its_reply_is_not_kept():
    with Scripted(SIZED + SIZED.replace(b"one", b"old")) as server:
        assert get(server.url, times=2) == [(b"one", b"two")] * 2


@pytest.mark.quick
def test_a_refusal_is_read_though_the_body_could_not_all_be_sent():
    refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
    with (
        Scripted(refusal, hangs_up=True) as server,
        contextlib.closing(Http(server.url, "secret")) as http,
        http.request("/", bytes(32 << 20)) as reply,
    ):
        assert reply.status == 413


def redirecting(status, to):
    return Scripted(
        f"HTTP/1.1 {status} Go\r\nLocation: {to}/new\r\nContent-Length: 0\r\n\r\n".encode()
    )


@pytest.mark.quick
def test_a_redirect_is_followed_and_the_token_stays_behind():
    with Scripted(SIZED) as server, redirecting(308, server.url) as old:
        assert get(old.url, 2, body=b"") == [(b"one", b"two")] * 2
        assert "Bearer secret" in old.heads[-1] and "secret" not in str(server.heads)
        assert server.heads[0].startswith("POST /new ")


@pytest.mark.parametrize(
    ("to", "error", "requests"),
    [
        ("", "redirects 20 times", 20),
        ("ftp://127.0.0.1", "leads to no", 1),
        ("//[", "leads to no", 1),
    ],
    ids=["itself", "another scheme", "no URL"],
)
@pytest.mark.quick
def test_a_redirect_that_leads_nowhere_is_a_fault(to, error, requests):
    with redirecting(307, to) as server, pytest.raises(CacheError, match=error):
        get(server.url)
    assert ["Bearer secret" in head for head in server.heads] == [True] * requests
    assert server.connections == 1


def test_a_redirect_that_turns_a_post_into_a_get_is_a_fault():
    with Scripted(SIZED) as server, redirecting(301, server.url) as old:
        assert get(old.url) == [(b"one", b"two")]
        with pytest.raises(CacheError, match="turned a POST into a GET"):
            get(old.url, body=b"")


def test_only_the_proxy_of_the_urls_own_scheme_counts(monkeypatch):
    with Scripted(SIZED) as server, Scripted(SIZED) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks5"))
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:word@"))
        get(server.url)
        assert proxy.heads[0].startswith(f"GET {server.url}/path ")
        assert base64.b64encode(b"me:word").decode() in proxy.heads[0]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        get(server.url)
        assert (len(proxy.heads), len(server.heads)) == (1, 1)


@pytest.mark.parametrize("proxy", ["ftp://me:password@127.0.0.1", "http://me:password@127.0.0.1:x"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    with pytest.raises(CacheError, match=r"http_proxy (must name|is not)") as raised:
        get("http://cukiln.invalid")
    assert "password" not in str(raised.value)


def test_https_goes_through_a_proxy_that_never_sees_the_token(monkeypatch, context):
    with Scripted(SIZED, tls=context) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:p%40ss@"))
        assert get("https://cukiln.invalid/prefix") == [(b"one", b"two")]
        outer, inner = proxy.heads
        assert outer.startswith("CONNECT cukiln.invalid:443 ") and "secret" not in outer
        assert base64.b64encode(b"me:p@ss").decode() in outer
        assert inner.startswith("GET /prefix/path ") and "Bearer secret" in inner
        assert "Proxy-Authorization" not in inner
        with pytest.raises(CacheError, match="CERTIFICATE_VERIFY_FAILED"):
            get("https://other.invalid")


@contextlib.contextmanager
def tls_proxy_to(server, context):
    """Yields the URL of an https:// proxy that makes one tunnel, whatever host it is asked for."""

    def tunnel():
        with (
            contextlib.suppress(OSError),
            context.wrap_socket(listener.accept()[0], True) as near,
            socket.create_connection(server.server_address) as far,
        ):
            assert near.recv(1 << 16).startswith(b"CONNECT ")
            near.sendall(OK + b"\r\n")
            while piece := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                (far if source is near else near).sendall(piece)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, daemon=True).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("is_sized", [True, False], ids=["kept", "ended by hanging up"])
def test_https_goes_through_an_https_proxy(monkeypatch, context, is_sized):
    body = bytes(range(256)) * 2000
    head = OK + (b"Content-Length: %d\r\n\r\n" % len(body) if is_sized else b"\r\n")
    with Scripted(head + body, not is_sized, context) as server:
        with tls_proxy_to(server, context) as proxy:
            monkeypatch.setenv("https_proxy", proxy)
            with contextlib.closing(Http("https://cukiln.invalid", "secret")) as http:
                for _ in range(1 + is_sized):
                    with http.request("/", b"{}") as reply:
                        assert reply.read_rest(len(body)) == body
        with tls_proxy_to(server, context) as proxy:
            monkeypatch.setenv("https_proxy", proxy)
            with pytest.raises(CacheError, match="CERTIFICATE_VERIFY_FAILED"):
                get("https://other.invalid")


def test_a_redirect_never_leaves_tls(monkeypatch, context):
    with Scripted(SIZED) as plain, redirecting(308, plain.url) as proxy:
        proxy.tls = context
        monkeypatch.setenv("https_proxy", proxy.url)
        with pytest.raises(CacheError, match="from https:// to http://"):
            get("https://cukiln.invalid")
        assert plain.connections == 0


def test_a_proxy_that_refuses_is_named(monkeypatch):
    with Scripted(b"HTTP/1.1 407 Who are you\r\n\r\n") as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        with pytest.raises(CacheError, match="the proxy said 407"):
            get("https://cukiln.invalid")


def test_a_proxy_is_not_sent_its_password_in_the_clear_by_mistake(monkeypatch):
    with Scripted(SIZED) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("http://", "https://me:password@"))
        with pytest.raises(CacheError, match="server away"):
            get("https://cukiln.invalid")
        assert proxy.heads[0].startswith("\x16\x03") and "CONNECT" not in str(proxy.heads)  # TLS


@pytest.mark.parametrize("start", [OK, CHUNKED], ids=["head", "chunk"])
def test_a_trickle_cannot_hold_the_client(start):
    def trickle():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(start)
            for _ in range(200):
                connection.sendall(b"0")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        http = Http(f"http://127.0.0.1:{listener.getsockname()[1]}", None, "")
        with pytest.raises(CacheError, match="too slowly"), http.request("/", None, 1) as reply:
            reply.read_rest(100)


def test_a_connection_that_was_in_use_at_the_close_is_not_kept():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        http = Http(f"http://127.0.0.1:{listener.getsockname()[1]}", None)

        def ask():
            with http.request("/") as reply:
                return reply.read_rest(100)

        asking = pool.submit(ask)
        with listener.accept()[0] as connection:
            connection.settimeout(10)
            assert connection.recv(1000).startswith(b"GET /")
            http.close()
            connection.sendall(SIZED)
            assert (asking.result(10), connection.recv(1)) == (b"one\ntwo", b"")


def test_a_child_forked_while_a_thread_sets_up_tls_can_do_so_too(context):
    with Scripted(SIZED, tls=context) as server:
        code = f"""if True:
            import os, signal, sys, threading, time
            from cukiln._transport.http import Http
            def ask():
                with Http({server.url.replace("http", "https")!r}, "secret").request("/"):
                    pass
            threading.Thread(target=ask).start()
            while "ssl" not in sys.modules:
                time.sleep(0.0001)
            if not os.fork():
                signal.alarm(20)
                ask()
                os._exit(0)
            print(os.wait()[1])
        """
        assert programs.run_alone(code) == b"0\n"


@pytest.mark.quick
def test_a_plain_request_imports_only_the_transport_and_h11():
    with Scripted(SIZED) as server:
        code = f"""if True:
            import sys
            from cukiln._transport.http import Http
            with Http({server.url!r}, "secret").request("/", b"") as reply:
                assert reply.status == 200
            slow = "cukiln_core.socket_owners email encodings.idna ssl urllib.request"
            print([name for name in slow.split() if name in sys.modules])
        """
        assert programs.run_alone(code) == b"[]\n"
