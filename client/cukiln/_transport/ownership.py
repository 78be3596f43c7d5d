"""Keeps a client that has no token away from the servers of this machine's other users.

Anyone may listen on a free port, and would then be sent source and be trusted with cubins.
"""

import os
import socket

from cukiln._transport.connection import CutShort
from cukiln_core.errors import CacheError, Reason
from cukiln_core.socket_owners import (
    Address,
    describe_user,
    is_established,
    is_this_machine,
    listener_owner,
    server_owner,
)


def require_own_server(connection: socket.socket) -> None:
    """Raises if the peer is another user of this machine. Call it before anything is sent."""
    if not is_this_machine(server := connection.getpeername()):
        return  # Who runs a server on another machine cannot be known.
    uid = server_owner(connection.getsockname(), server)
    if uid is None and not is_established(connection):
        raise CutShort  # It has hung up already, as a tunnel does when its far end is away.
    _require_this_user(server, uid)


def require_own_listener(host: str, port: int) -> None:
    """Raises if a proxy, whose own connection we cannot see, would reach another user here."""
    # Any other name is for the proxy to resolve, and looking it up here could take long.
    is_own_name = host.rstrip(".").rpartition(".")[2] == "localhost" or host == socket.gethostname()
    flags = 0 if is_own_name else socket.AI_NUMERICHOST
    try:
        found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM, flags=flags)
    except socket.gaierror:
        return
    for *_, address in found:
        if is_this_machine(address) and (uid := listener_owner(address)) is not None:
            _require_this_user(address, uid)


def _require_this_user(server: Address, uid: int | None) -> None:
    if uid == os.geteuid():
        return
    owner = "a user who cannot be identified" if uid is None else describe_user(uid)
    raise CacheError(
        Reason.OTHER_USERS_SERVER,
        f"port {server[1]} of {server[0]} belongs to {owner}, and no CUKILN_TOKEN is set",
    )
