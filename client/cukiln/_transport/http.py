"""Requests to one server, with kept connections, proxies, redirects and TLS.

Programs and commands share this one transport. A program needs its redirects, TLS and kept
connections in any case, and proxies add fewer lines to it than an adapter for httpx would take.
A local hit has little time, so what only some routes need is imported when such a route is made.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from cukiln._tasks import Task, fork_lock
from cukiln._transport.connection import Connection, Reply
from cukiln_core.errors import CacheError, Reason
from cukiln_core.limits import CONNECT_SECONDS, MIB, SILENCE_SECONDS
from cukiln_core.protocol import JOB_HEADER, PROTOCOL, PROTOCOL_HEADER

JSON, BINARY = "application/json", "application/octet-stream"

_PORTS = {"http": 80, "https": 443}
_REDIRECTS_OF_A_POST = (307, 308)
_REDIRECTS = (301, 302, 303, *_REDIRECTS_OF_A_POST)
_MAX_REDIRECTS = 20
_URL_SYNTAX = "%/:?@!$&'()*+,;=[]"
_AGENT = {"User-Agent": "cuKiln"}


class Http:
    """A client for one server. Any thread may use it. A forked child needs one of its own."""

    def __init__(
        self, url: str, token: str | None, job_label: str = "", *, waits_for_dns: bool = True
    ) -> None:
        self._url, self._token, self._waits_for_dns = url, token, waits_for_dns
        self._headers = {PROTOCOL_HEADER: PROTOCOL, **_AGENT}
        if job_label:
            self._headers[JOB_HEADER] = quote(job_label)
        self._routes: dict[tuple[str, str, str | None], _Route] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def request(
        self,
        path: str,
        body: bytes | None = None,
        silence: float = SILENCE_SECONDS,
        content_type: str = JSON,
    ) -> Iterator[Reply]:
        """Sends a GET, or a POST of `body`. Any fault of the network is raised as a CacheError."""
        url, token, via = urlsplit(self._url + path), self._token, ""
        headers = self._headers if body is None else self._headers | {"Content-Type": content_type}
        try:
            for _ in range(_MAX_REDIRECTS):
                route = self._route_to(url, token)
                via = route.via
                with route.request(url, headers, body, silence) as reply:
                    if reply.status not in _REDIRECTS or "location" not in reply.headers:
                        reply.reason += via
                        yield reply
                        return
                    reply.read_rest(MIB)
                url, former = _redirected(url, reply, is_post=body is not None), url
                token = token if _is_same_server(former, url) else None
            raise OSError(f"it redirects {_MAX_REDIRECTS} times or more")
        except OSError as error:
            detail = f"{self._url}: {error.strerror or error}{via}"
            raise CacheError(Reason.SERVER_AWAY, detail) from error
        finally:
            if self._is_closed:  # Another thread closed it while this request was under way.
                self.close()

    def close(self) -> None:
        """Requests that are under way go on, and their connections are closed when they end."""
        self._is_closed = True
        for route in list(self._routes.values()):
            while connection := route.take_idle():
                connection.close()

    def _route_to(self, url: SplitResult, token: str | None) -> "_Route":
        if (key := (url.scheme, url.netloc, token)) not in self._routes:
            with fork_lock:  # A new route may import modules.
                if key not in self._routes:
                    self._routes[key] = _Route(url, token, self._waits_for_dns)
        return self._routes[key]


class _Route:
    """The way to one host and port, directly or through a proxy, and its idle connections."""

    def __init__(self, server: SplitResult, token: str | None, waits_for_dns: bool) -> None:
        self._server, self._token, self._waits_for_dns = server, token, waits_for_dns
        self._proxy = _proxy_for(server)
        self._peer = self._proxy or server
        # Messages name the variable and not its URL, which may hold a password.
        self.via = f", by way of the proxy in {server.scheme}_proxy" if self._proxy else ""
        self._proxy_headers = _credentials(self._proxy) if self._proxy else {}
        if "https" in (server.scheme, self._peer.scheme):
            import ssl

            self._tls = ssl.create_default_context()
        if not token:
            from cukiln._transport import ownership

            self._require_own_server = ownership.require_own_server
            self._require_own_listener = ownership.require_own_listener
        self._lookup = Task(self._look_up)
        self._idle: list[Connection] = []

    @contextlib.contextmanager
    def request(
        self, url: SplitResult, headers: dict[str, str], body: bytes | None, silence: float
    ) -> Iterator[Reply]:
        method, headers = "GET", {"Host": url.netloc, **headers}
        if body is not None:
            method = "POST"
            headers |= {"Content-Length": str(len(body))}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}".strip()
        elif self._proxy:
            self._require_own_listener(*_address(url))
        target = quote((url.path or "/") + (url.query and f"?{url.query}"), _URL_SYNTAX)
        if self._proxy and url.scheme == "http":
            target, headers = f"http://{url.netloc}{target}", headers | self._proxy_headers

        connection, reply = self._send(method, target, headers, body or b"", silence)
        try:
            yield reply
        finally:
            if connection.prepare_for_reuse():
                self._idle.append(connection)
            else:
                connection.close()

    def take_idle(self) -> Connection | None:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return None

    def _send(
        self, method: str, target: str, headers: dict[str, str], body: bytes, silence: float
    ) -> tuple[Connection, Reply]:
        if connection := self.take_idle():
            try:
                with _closed_on_error(connection):
                    return connection, connection.send(method, target, headers, body, silence)
            except TimeoutError:
                raise
            except OSError:
                pass  # The peer may have closed it since its last use.
        timeout = min(silence, CONNECT_SECONDS)
        with _closed_on_error(connection := self._connect(timeout)):
            if self._peer.scheme == "https":
                connection.start_tls(self._tls, str(self._peer.hostname), timeout)
            if self._proxy and self._server.scheme == "https":
                self._open_tunnel(connection, silence)
                connection.start_tls(self._tls, str(self._server.hostname), timeout)
            return connection, connection.send(method, target, headers, body, silence)

    def _open_tunnel(self, connection: Connection, silence: float) -> None:
        host, port = _address(self._server)
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        headers = {"Host": target, **_AGENT, **self._proxy_headers}
        reply = connection.send("CONNECT", target, headers, b"", silence)
        if not 200 <= reply.status < 300:
            raise OSError(f"the proxy said {reply.status} {reply.reason}")

    def _connect(self, timeout: float) -> Connection:
        """Tries each address, since another user may hold the port at only one of them."""
        failures: list[Exception] = []
        for family, kind, protocol, _, address in self._addresses(timeout):
            try:
                with _closed_on_error(opened := socket.socket(family, kind, protocol)):
                    opened.settimeout(timeout)
                    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    opened.connect(address)
                    if not self._token:
                        self._require_own_server(opened)
                    return Connection(opened)
            except (CacheError, OSError) as error:
                failures.append(error)
        # Another user's server says more than a refused connection does.
        raise next((each for each in failures if isinstance(each, CacheError)), failures[-1])

    def _addresses(self, timeout: float) -> list[Any]:
        """Resolves the peer's name.

        A lookup that outlasts the limit goes on, and the next connection takes its result.
        """
        if self._waits_for_dns:
            return self._look_up()
        if not (lookup := self._lookup).start().wait(timeout):
            raise TimeoutError(f"looking up {self._peer.hostname} takes more than {timeout:g} s")
        self._lookup = Task(self._look_up)
        return lookup.result()

    def _look_up(self) -> list[Any]:
        host, port = _address(self._peer)
        # A name in bytes spares the import of the IDNA codec.
        return socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)


@contextlib.contextmanager
def _closed_on_error(opened: Connection | socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        opened.close()
        raise


def _address(url: SplitResult) -> tuple[str, int]:
    """Returns the host and the port. Raises ValueError if the URL has no usable ones."""
    if url.scheme not in _PORTS or not url.hostname:
        raise ValueError("it is not an http:// or https:// URL")
    return url.hostname, url.port or _PORTS[url.scheme]


def _redirected(url: SplitResult, reply: Reply, is_post: bool) -> SplitResult:
    """Returns where the reply leads, or raises if it must not be followed."""
    try:
        location = quote(reply.headers["location"], _URL_SYNTAX + "#", "latin-1")
        new = urlsplit(urljoin(url.geturl(), location))
        host, _ = _address(new)
    except ValueError:
        raise OSError("a redirect leads to no http:// or https:// URL") from None
    if (url.scheme, new.scheme) == ("https", "http"):
        raise OSError("a redirect leads from https:// to http://")
    if is_post and reply.status not in _REDIRECTS_OF_A_POST:
        raise OSError(f"a redirect to {host} would have turned a POST into a GET")
    return new._replace(netloc=new.netloc.rpartition("@")[2])


def _is_same_server(old: SplitResult, new: SplitResult) -> bool:
    """Says whether a redirect stays with the server, and so may keep the token.

    A move from http:// to https:// on a host's usual ports stays with the same server.
    """
    ends = [(url.scheme, _address(url)[1]) for url in (old, new)]
    is_upgrade = ends == [("http", 80), ("https", 443)]
    return old.hostname == new.hostname and (ends[0] == ends[1] or is_upgrade)


def _proxy_for(server: SplitResult) -> SplitResult | None:
    if (variable := f"{server.scheme}_proxy") not in map(str.lower, os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    if not (named := getproxies().get(server.scheme)) or proxy_bypass(server.netloc):
        return None
    try:
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        if proxy.scheme not in _PORTS:
            raise CacheError(
                Reason.SERVER_AWAY, f"{variable} must name an http:// or https:// proxy"
            )
        _address(proxy)
    except ValueError:  # Its text may hold a password.
        raise CacheError(Reason.SERVER_AWAY, f"{variable} is not a URL") from None
    return proxy


def _credentials(proxy: SplitResult) -> dict[str, str]:
    from base64 import b64encode

    if not (proxy.username or proxy.password):
        return {}
    secret = unquote_to_bytes(os.fsencode(f"{proxy.username}:{proxy.password or ''}"))
    return {"Proxy-Authorization": f"Basic {b64encode(secret).decode()}"}
