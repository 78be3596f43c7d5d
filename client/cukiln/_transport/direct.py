"""A launch's direct connections to the server, which are kept. Safe across threads and fork."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from cukiln_core.retries import retry
from cukiln._tasks import Task
from cukiln._transport.connection import Connection
from cukiln._transport.reply import Reply
from cukiln_core.errors import CacheError
from cukiln_core.limits import CONNECT_SECONDS

if TYPE_CHECKING:
    from ssl import SSLContext


class DirectTransport:
    def __init__(self, url: str, tls: "SSLContext | None", waits_for_dns: bool) -> None:
        self._server = urlsplit(url)
        self._tls = tls
        self._waits_for_dns = waits_for_dns
        # By process, since a forked child must not speak on its parent's connections.
        self._idle: dict[int, list[Connection]] = {}
        self._lookups: dict[int, Task[list[Any]]] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, silence: float
    ) -> Iterator[Reply]:
        idle = self._idle.setdefault(os.getpid(), [])
        headers = {"Host": self._server.netloc, **headers}
        if method == "POST":
            headers["Content-Length"] = str(len(body))
        kept = None
        with contextlib.suppress(IndexError):
            kept = idle.pop()
        unused = iter([kept])
        timeout, has_token = min(silence, CONNECT_SECONDS), "Authorization" in headers

        def send() -> tuple[Connection, Reply]:
            connection = next(unused, None) or self._connect(timeout, has_token)
            with _closed_on_error(connection):
                start = f"{method} {self._server.path}{path}"
                return connection, connection.send(start, headers, body, silence)

        # The server may have closed a kept connection since its last use.
        connection, reply = retry(send, _may_have_been_closed, tries=2 if kept else 1)
        try:
            yield reply
        finally:
            if connection.is_reusable:
                idle.append(connection)
            else:
                connection.close()
            if self._is_closed:  # by another thread, while this connection was in use
                self.close()

    def close(self) -> None:
        """Requests that are under way go on, and their connections are closed when they end."""
        self._is_closed = True
        for idle in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    idle.pop().close()

    def _connect(self, timeout: float, has_token: bool) -> Connection:
        connection = _first_to_connect(self._addresses(timeout), timeout, has_token)
        if self._tls:
            with _closed_on_error(connection):
                connection.start_tls(self._tls, str(self._server.hostname))
        return connection

    def _addresses(self, timeout: float) -> list[Any]:
        """A lookup that outlasts the limit goes on, and the next connection takes its result."""
        host, port = str(self._server.hostname), self._server.port or (443 if self._tls else 80)
        # As bytes, which spares the import of the IDNA codec.
        lookup = Task(lambda: socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM))
        if not self._waits_for_dns:
            lookup = self._lookups.setdefault(os.getpid(), lookup)
            if not lookup.start().wait(timeout):
                raise TimeoutError(f"looking up {host} takes more than {timeout:g} s")
            self._lookups.pop(os.getpid(), None)
        lookup.run()
        return list(lookup.result())


def _first_to_connect(addresses: list[Any], timeout: float, has_token: bool) -> Connection:
    """Another user may hold the port at one address of `localhost`, and our server at the other."""
    failure: Exception | None = None
    for address in addresses:
        try:
            return Connection(address, timeout, has_token)
        except (CacheError, OSError) as error:
            if not isinstance(failure, CacheError):  # which says more than a refused connection
                failure = error
    assert failure
    raise failure


@contextlib.contextmanager
def _closed_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise


def _may_have_been_closed(error: Exception) -> bool:
    return isinstance(error, OSError) and not isinstance(error, TimeoutError)
