"""The listening socket and uvicorn around it: TLS, and how each signal stops it."""

import errno
import signal
import socket
import ssl
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cukiln_core.deadline import CLOSING_SECONDS, end_within
from cukiln_core.errors import ConfigurationError
from cukiln_core.protocol import PROTOCOL, PROTOCOL_HEADER
from cukiln_core.settings import ServiceSettings
from cukiln_core.socket_owners import describe_user, listener_owner
from cukiln_server.auth.owner import OwnerCheckingProtocol
from cukiln_server.runtime.connection_limits import ConnectionLimits

STOP_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, settings: ServiceSettings, requires_tokens: bool = False
    ) -> None:
        protocol = HttpToolsProtocol if requires_tokens else OwnerCheckingProtocol
        limits = ConnectionLimits(app, protocol, _KEEP_ALIVE_SECONDS)
        config = uvicorn.Config(
            limits,
            http=cast(Any, limits.protocol),
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            headers=[(PROTOCOL_HEADER, PROTOCOL)],
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=STOP_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        super().__init__(config)
        self._drain_seconds = settings.drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM:
            self.config.timeout_graceful_shutdown = self._drain_seconds
        end_within((self.config.timeout_graceful_shutdown or 0) + CLOSING_SECONDS)
        super().handle_exit(sig, frame)


def listen(settings: ServiceSettings) -> socket.socket:
    if settings.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise ConfigurationError(
                f"--tls-cert and --tls-key must be a PEM chain and its unencrypted key: {error}"
            ) from error
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        holder = _holder_of(host, port, family) if error.errno == errno.EADDRINUSE else ""
        raise ConfigurationError(
            f"cannot listen on {host}:{port}: {error.strerror}.{holder} "
            "Try another --host or --port"
        ) from error


def _holder_of(host: str, port: int, family: int) -> str:
    uid = listener_owner(socket.getaddrinfo(host or None, port, family)[0][4])
    return "" if uid is None else f" The port belongs to {describe_user(uid)}."
