"""Reaches one server: directly where the time of an import matters, and otherwise by httpx."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from cukiln._transport.direct import DirectTransport
from cukiln._transport.proxies import proxy_for
from cukiln._transport.reply import Reply
from cukiln_core.errors import CacheError
from cukiln_core.limits import SILENCE_SECONDS
from cukiln_core.protocol import JOB_HEADER, PROTOCOL, PROTOCOL_HEADER
from cukiln_core.errors import Reason

if TYPE_CHECKING:
    from ssl import SSLContext

    from cukiln._transport.httpx_transport import HttpxTransport

_REDIRECTS = (301, 302, 303, 307, 308)

# A child that is forked while a background thread imports would wait for that module for ever.
_holding_off_forks = threading.RLock()
os.register_at_fork(
    before=_holding_off_forks.acquire,
    after_in_parent=_holding_off_forks.release,
    after_in_child=_holding_off_forks.release,
)


class Http:
    def __init__(
        self,
        url: str,
        token: str | None,
        job_label: str = "",
        *,
        is_launch: bool = True,
        waits_for_dns: bool = True,
    ) -> None:
        self._url = url
        self._headers = {PROTOCOL_HEADER: PROTOCOL, "User-Agent": "cuKiln"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        if job_label:
            self._headers[JOB_HEADER] = quote(job_label)
        scheme, host = urlsplit(url)[:2]
        self._transport: DirectTransport | HttpxTransport
        with _holding_off_forks:
            # Not its URL, which may hold a password.
            self._via = (
                f", by way of the proxy in {scheme}_proxy" if proxy_for(scheme, host) else ""
            )
            if is_launch and not self._via:
                tls = _tls_context() if scheme == "https" else None
                self._transport = DirectTransport(url, tls, waits_for_dns)
            else:
                self._transport = _by_httpx(url)

    @contextlib.contextmanager
    def request(
        self, path: str, body: bytes | None = None, silence: float = SILENCE_SECONDS
    ) -> Iterator[Reply]:
        """A GET, or a POST of `body`. Any fault of the network is raised as a CacheError."""
        method, headers, transport = "GET", self._headers, self._transport
        if body is not None:
            method, headers = "POST", headers | {"Content-Type": "application/json"}
        try:
            with transport.request(method, path, headers, body or b"", silence) as reply:
                if reply.status not in _REDIRECTS or not isinstance(transport, DirectTransport):
                    reply.reason += self._via
                    yield reply
                    return
            with _holding_off_forks:
                if self._transport is transport:
                    self._transport = _by_httpx(self._url)
            transport.close()
            with self._transport.request(method, path, headers, body or b"", silence) as reply:
                yield reply
        except OSError as error:
            detail = f"{self._url}: {error.strerror or error}{self._via}"
            raise CacheError(Reason.SERVER_AWAY, detail) from error

    def close(self) -> None:
        self._transport.close()


def _by_httpx(url: str) -> "HttpxTransport":
    from cukiln._transport.httpx_transport import HttpxTransport

    return HttpxTransport(url)


def _tls_context() -> "SSLContext":
    import ssl

    return ssl.create_default_context()
