"""Tells the connections of the user who started the server from those of all others."""

import asyncio
import os
import socket

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cukiln_core.errors import ConfigurationError
from cukiln_core.socket_owners import client_owner, listener_owner

_IS_OWNER = "cukiln.is_owner"


class OwnerCheckingProtocol(HttpToolsProtocol):
    """Asks the kernel once for each connection, and puts the answer in each request's state."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        client, server = map(transport.get_extra_info, ("peername", "sockname"))
        uid = client_owner(client, server) if client and server else None
        self.app_state = {**self.app_state, _IS_OWNER: uid == os.geteuid()}
        super().connection_made(transport)


def is_from_owner(scope: Scope) -> bool:
    return bool(scope.get("state", {}).get(_IS_OWNER))


def require_known_owners(listener: socket.socket) -> None:
    """Raises ConfigurationError unless the kernel names our own listener's user.

    Where the kernel does not name a socket's user, the owner would be refused too.
    """
    if listener_owner(listener.getsockname()) != os.geteuid():
        raise ConfigurationError(
            "this system does not say which user a connection is from, so a server needs "
            "--require-tokens: first run `cukiln token create NAME --role admin`"
        )
