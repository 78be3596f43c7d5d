"""HTTP with kept connections and a limit on every wait. Safe across threads and fork.

On http.client, because importing a larger library takes longer than ten cache hits.
"""

import base64
import contextlib
import http.client
import os
import ssl
import time
from collections.abc import Iterator
from urllib.parse import SplitResult, quote, unquote, urlsplit

from cukiln_core.errors import CacheError
from cukiln_core.limits import SILENCE_SECONDS
from cukiln_core.reasons import Reason
from cukiln_core.requests import JOB_HEADER

CONNECT_SECONDS = 2.0
# A body must keep up this pace, so that a trickle cannot hold a program for long.
_SLOWEST_BYTES_PER_SECOND = 50_000

Response = http.client.HTTPResponse


class Http:
    def __init__(self, url: str, token: str | None, job: str) -> None:
        self._url = url
        self._server = urlsplit(url)
        self._proxy = _proxy_for(self._server)
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        if job:
            self._headers[JOB_HEADER] = quote(job)
        self._prefix = self._server.path
        if self._proxy and self._server.scheme == "http":
            self._prefix = url
            self._headers |= _proxy_headers(self._proxy)
        # By process, since a forked child must not speak on its parent's connections.
        self._idle: dict[int, list[http.client.HTTPConnection]] = {}

    @contextlib.contextmanager
    def request(
        self, path: str, body: bytes | None = None, silence: float = SILENCE_SECONDS
    ) -> Iterator[Response]:
        """A GET, or a POST of `body`. Any fault of the network is raised as a CacheError."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection, response = self._send(idle, path, body, silence)
            with contextlib.ExitStack() as unless_reusable:
                unless_reusable.callback(connection.close)
                unless_reusable.callback(response.close)
                yield response
                if response.isclosed() and not response.will_close:
                    unless_reusable.pop_all()
                    idle.append(connection)
        except (OSError, http.client.HTTPException) as error:
            raise CacheError(Reason.SERVER_AWAY, f"{self._url}: {error!r}") from error

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _send(
        self, idle: list[http.client.HTTPConnection], path: str, body: bytes | None, silence: float
    ) -> tuple[http.client.HTTPConnection, Response]:
        def send_on(connection: http.client.HTTPConnection) -> Response:
            try:
                if connection.sock is None:
                    connection.connect()
                connection.sock.settimeout(silence)
                method = "GET" if body is None else "POST"
                connection.request(method, self._prefix + path, body, self._headers)
                return connection.getresponse()
            except BaseException:
                connection.close()
                raise

        # The server may have closed a kept connection since its last use.
        with contextlib.suppress(
            IndexError, ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError
        ):
            return (kept := idle.pop()), send_on(kept)
        return (fresh := self._new_connection(min(silence, CONNECT_SECONDS))), send_on(fresh)

    def _new_connection(self, timeout: float) -> http.client.HTTPConnection:
        first_hop = self._proxy or self._server
        host = first_hop.netloc.rpartition("@")[2]
        if self._server.scheme == "http":
            return http.client.HTTPConnection(host, timeout=timeout)
        connection = http.client.HTTPSConnection(host, timeout=timeout)
        if self._proxy:
            connection.set_tunnel(self._server.netloc, headers=_proxy_headers(self._proxy))
        return connection


def read_body(response: Response, most_bytes: int) -> bytes:
    """The rest of the body. Raises as the network does, so call it inside `request`."""
    body, started = bytearray(), time.monotonic()
    while piece := response.read1(1 << 20):
        body += piece
        if len(body) > most_bytes:
            raise CacheError(Reason.BAD_REPLY, f"the reply is longer than {most_bytes} bytes")
        if time.monotonic() - started > SILENCE_SECONDS + len(body) / _SLOWEST_BYTES_PER_SECOND:
            raise TimeoutError("the reply is arriving too slowly")
    response.read()  # raises if the body was cut short, and frees the connection if not
    return bytes(body)


def _proxy_for(server: SplitResult) -> SplitResult | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None  # spares the import
    from urllib.request import getproxies, proxy_bypass

    proxy = getproxies().get(server.scheme)
    if not proxy or proxy_bypass(server.netloc):
        return None
    try:
        return urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:
        raise CacheError(Reason.SERVER_AWAY, f"{server.scheme}_proxy is not a URL") from None


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(credentials).decode()}"}
