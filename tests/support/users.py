"""Sockets that the kernel takes for another user's. Only root can make them."""

import contextlib
import ctypes
import http.client
import socket

from tests.support.network import Relay

NOBODY = 65534
_libc = ctypes.CDLL(None)


@contextlib.contextmanager
def sockets_of(uid):
    """A socket belongs to its maker's file-system uid, which is this thread's own."""
    before = _libc.setfsuid(uid)
    try:
        assert _libc.setfsuid(-1) == uid, "this test must run as root"
        yield
    finally:
        _libc.setfsuid(before)


def new_socket(uid, host="127.0.0.1"):
    with sockets_of(uid):
        return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)


def listener_of(uid, host="127.0.0.1", port=0):
    listener = new_socket(uid, host)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    listener.bind((host, port))
    listener.listen(128)
    return listener


def received_by(listener):
    """What each connection that has ended sent to a listener that never accepted it."""
    listener.setblocking(False)
    found = []
    with contextlib.suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as connection:
                connection.settimeout(10)
                found.append(connection.recv(1 << 16))
    return found


def http_of(uid, port, host="127.0.0.1"):
    connection = http.client.HTTPConnection("127.0.0.1", int(port))
    connection.sock = new_socket(uid, host)
    connection.sock.settimeout(30)
    connection.sock.connect((host, int(port)))
    return contextlib.closing(connection)


def relay_of(uid, port):
    """Its threads inherit the uid, so it is that user's server to a client, and the reverse."""
    with sockets_of(uid):
        return Relay(port)
