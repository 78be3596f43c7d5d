"""Requests by httpx: those of the commands, and those that go through a proxy or a redirect."""

import contextlib
import logging
import os
import ssl
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import httpcore  # noqa: F401 - httpx would import it later, when a fork is no longer held off
import httpx

from cukiln._transport.ownership import require_own_listener, require_own_server
from cukiln._transport.proxies import proxy_for
from cukiln._transport.reply import CutShort, Reply
from cukiln_core.errors import CacheError
from cukiln_core.limits import CONNECT_SECONDS
from cukiln_core.errors import Reason

_is_ours = ContextVar("cuKiln's request", default=False)
# A program that logs at INFO would otherwise get a line for every kernel.
logging.getLogger("httpx").addFilter(lambda _: not _is_ours.get())


class HttpxTransport:
    def __init__(self, url: str) -> None:
        self._url = url
        self._clients: dict[int, httpx.Client] = {}  # a forked child must not use its parent's
        self._open_requests: list[int] = []  # the process of each
        self._is_closed = False

    @contextlib.contextmanager
    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, silence: float
    ) -> Iterator[Reply]:
        timeout = httpx.Timeout(silence, connect=min(silence, CONNECT_SECONDS))
        url = self._url + path
        with (
            self._client() as client,
            _as_os_errors(),
            client.stream(method, url, headers=headers, content=body, timeout=timeout) as response,
        ):
            if response.request.method != method:
                raise OSError(f"a redirect to {response.url.host} turned a POST into a GET")
            yield Reply(
                response.status_code, response.reason_phrase, response.headers, _body(response)
            )

    def close(self) -> None:
        """Requests that are under way go on, and the last of them closes the connections."""
        self._is_closed = True
        if os.getpid() not in self._open_requests and (
            client := self._clients.pop(os.getpid(), None)
        ):
            client.close()

    @contextlib.contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        self._open_requests.append(process := os.getpid())
        token = _is_ours.set(True)
        try:
            if not (client := self._clients.get(process)):
                transport = _ByProxy(needs_tls=self._url.lower().startswith("https:"))
                client = httpx.Client(transport=transport, follow_redirects=True)
            yield self._clients.setdefault(process, client)
        finally:
            _is_ours.reset(token)
            self._open_requests.remove(process)
            if self._is_closed:
                self.close()


class _ByProxy(httpx.BaseTransport):
    """httpx would obey ALL_PROXY too, and fail on a SOCKS proxy even for a host that needs none."""

    def __init__(self, needs_tls: bool) -> None:
        self._needs_tls = needs_tls
        self._transports: dict[tuple[str, bytes], httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        scheme, host = origin = request.url.scheme, request.url.netloc
        if self._needs_tls and scheme != "https":
            raise OSError("a redirect leads from https:// to http://")
        if "Authorization" not in request.headers:  # a redirect leaves the token behind, too
            request.extensions = {**request.extensions, "trace": _check_new_connection}
            if proxy_for(scheme, host.decode()):
                port = request.url.port or (443 if scheme == "https" else 80)
                require_own_listener(request.url.host, port)
        if origin not in self._transports:
            tls = ssl.create_default_context() if scheme == "https" else False
            proxy, limits = proxy_for(scheme, host.decode()), httpx.Limits(max_connections=None)
            try:
                transport = httpx.HTTPTransport(verify=tls, limits=limits, proxy=proxy)
            except httpx.InvalidURL:  # its text may hold a password
                raise CacheError(Reason.SERVER_AWAY, f"{scheme}_proxy is not a URL") from None
            except (ImportError, ValueError):
                raise OSError(f"{scheme}_proxy must name an http:// or https:// proxy") from None
            self._transports.setdefault(origin, transport)
        return self._transports[origin].handle_request(request)

    def close(self) -> None:
        for transport in list(self._transports.values()):
            transport.close()


def _check_new_connection(event: str, about: dict[str, Any]) -> None:
    """httpcore calls this at each step of a request. The connection may be to a proxy."""
    if event == "connection.connect_tcp.complete":
        stream = about["return_value"]
        with contextlib.ExitStack() as on_error:
            on_error.callback(stream.close)
            require_own_server(stream.get_extra_info("socket"))
            on_error.pop_all()


def _body(response: httpx.Response) -> Iterator[bytes]:
    with _as_os_errors():
        yield from response.iter_bytes()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except httpx.ProxyError as error:
        raise OSError(f"the proxy said {error}") from error
    except (httpx.ReadError, httpx.RemoteProtocolError) as error:
        raise CutShort from error
    except httpx.HTTPError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        raise cause or OSError(str(error)) from None
