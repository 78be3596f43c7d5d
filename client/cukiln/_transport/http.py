"""Reaches one server, through TLS or a proxy, on kept connections. Safe across threads and fork."""

import binascii
import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from cukiln._tasks import Task
from cukiln._transport.connection import Connection, Reply
from cukiln_core.errors import CacheError
from cukiln_core.limits import SILENCE_SECONDS
from cukiln_core.protocol import JOB_HEADER, PROTOCOL, PROTOCOL_HEADER
from cukiln_core.reasons import Reason

if TYPE_CHECKING:
    from ssl import SSLContext

_CONNECT_SECONDS = 2.0

# A child that is forked while a background thread imports would wait for that module for ever.
_holding_off_forks = threading.RLock()
os.register_at_fork(
    before=_holding_off_forks.acquire,
    after_in_parent=_holding_off_forks.release,
    after_in_child=_holding_off_forks.release,
)


class Http:
    def __init__(self, url: str, token: str | None, job: str, patient: bool = True) -> None:
        """Unless `patient`, looking up the server's name counts toward the limit on connecting."""
        self._url = url
        self._patient = patient
        self._server = urlsplit(url)
        with _holding_off_forks:
            self._proxy = _proxy_for(self._server)
            self._tls = _tls_context() if self._server.scheme == "https" else None
        self._headers = {"Host": self._server.netloc, PROTOCOL_HEADER: PROTOCOL}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        if job:
            self._headers[JOB_HEADER] = quote(job)
        self._prefix = self._server.path
        if self._proxy and self._server.scheme == "http":
            self._prefix = url
            self._headers |= _proxy_headers(self._proxy)
        # By process, since a forked child must not speak on its parent's connections.
        self._idle: dict[int, list[Connection]] = {}
        self._lookups: dict[int, Task[list[Any]]] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def request(
        self, path: str, body: bytes | None = None, silence: float = SILENCE_SECONDS
    ) -> Iterator[Reply]:
        """A GET, or a POST of `body`. Any fault of the network is raised as a CacheError."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection, reply = self._send(idle, path, body, silence)
            try:
                yield reply
            finally:
                if reply.frees_the_connection:
                    idle.append(connection)
                else:
                    connection.close()
                if self._is_closed:  # by another thread, while this connection was in use
                    self.close()
        except OSError as error:
            raise CacheError(
                Reason.SERVER_AWAY, f"{self._url}: {error.strerror or error}"
            ) from error

    def close(self) -> None:
        """Requests that are under way go on, and their connections are closed when they end."""
        self._is_closed = True
        for idle in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    idle.pop().close()

    def _send(
        self, idle: list[Connection], path: str, body: bytes | None, silence: float
    ) -> tuple[Connection, Reply]:
        method, headers = "GET", self._headers
        if body is not None:
            about_body = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            method, headers = "POST", headers | about_body

        def send_on(connection: Connection) -> tuple[Connection, Reply]:
            with _closed_on_error(connection):
                start = f"{method} {self._prefix}{path}"
                return connection, connection.send(start, headers, body or b"", silence)

        try:
            return send_on(idle.pop())
        except TimeoutError:
            raise
        except (IndexError, OSError):  # the server may have closed it since its last use
            pass
        return send_on(self._connect(min(silence, _CONNECT_SECONDS)))

    def _connect(self, timeout: float) -> Connection:
        connection = self._open(timeout)
        if not self._tls:
            return connection
        with _closed_on_error(connection):
            host, port = _address(self._server)
            if self._proxy:
                target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                headers = {"Host": target} | _proxy_headers(self._proxy)
                reply = connection.send(f"CONNECT {target}", headers, b"", timeout)
                if reply.status != 200:
                    raise OSError(f"the proxy said {reply.status} {reply.reason}")
            connection.start_tls(self._tls, host)
        return connection

    def _open(self, timeout: float) -> Connection:
        *others, last = self._addresses(timeout)
        for address in others:
            with contextlib.suppress(OSError):
                return Connection(address, timeout)
        return Connection(last, timeout)

    def _addresses(self, timeout: float) -> list[Any]:
        """A lookup that outlasts the limit goes on, and the next connection takes its result."""
        host, port = _address(self._proxy or self._server)
        # As bytes, which spares the import of the IDNA codec.
        lookup = Task(lambda: socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM))
        if not self._patient:
            lookup = self._lookups.setdefault(os.getpid(), lookup)
            if not lookup.start().wait(timeout):
                raise TimeoutError(f"looking up {host} takes more than {timeout:g} s")
            self._lookups.pop(os.getpid(), None)
        lookup.run()
        return lookup.result()


@contextlib.contextmanager
def _closed_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise


def _tls_context() -> "SSLContext":
    import ssl

    return ssl.create_default_context()


def _address(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(server: SplitResult) -> SplitResult | None:
    variable = f"{server.scheme}_proxy"
    if variable not in map(str.lower, os.environ):
        return None  # spares the import
    from urllib.request import getproxies, proxy_bypass

    proxy = getproxies().get(server.scheme)
    if not proxy or proxy_bypass(server.netloc):
        return None
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        _address(parts)
    except ValueError:
        raise CacheError(Reason.SERVER_AWAY, f"{variable} is not a URL") from None
    if parts.scheme != "http":  # its password would be sent in the clear
        raise CacheError(Reason.SERVER_AWAY, f"{variable} must name an http:// proxy")
    return parts


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    encoded = binascii.b2a_base64(credentials, newline=False).decode()
    return {"Proxy-Authorization": f"Basic {encoded}"}
