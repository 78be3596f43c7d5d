"""Asks the kernel which user owns a TCP socket of this machine.

sock_diag finds one socket in microseconds. Where it is missing, as in gVisor, the tables in
/proc/net say the same.
"""

import contextlib
import errno
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

Address = tuple[Any, ...]  # as a socket gives it: a numeric host, a port, and more for IPv6

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_LOOPBACK_INTERFACE = 1
_ESTABLISHED, _SYN_RECV, _LISTEN = 1, 3, 10
# Of struct nlmsghdr and struct inet_diag_msg: the type, the state, the uid and the inode.
_DIAG_REPLY = struct.Struct("=4xH10x xB62xII")
_IPV4_PREFIX = bytes(10) + b"\xff\xff"
_ANY_IPV4, _ANY_IPV6 = _IPV4_PREFIX + bytes(4), bytes(16)
_LOOPBACK_FOR = {_ANY_IPV4: _IPV4_PREFIX + bytes([127, 0, 0, 1]), _ANY_IPV6: bytes(15) + b"\1"}
_OVERFLOW_UID = 65534


class _End(NamedTuple):
    ip: bytes  # an IPv4 address is mapped into IPv6
    port: int

    @classmethod
    def at(cls, address: Address) -> "_End":
        host = address[0].partition("%")[0]
        mapped = host if ":" in host else f"::ffff:{host}"
        return cls(socket.inet_pton(socket.AF_INET6, mapped), address[1])

    @property
    def is_ipv4(self) -> bool:
        return self.ip.startswith(_IPV4_PREFIX)


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int

    @property
    def owner(self) -> int | None:
        """Gives the owner's uid, or None if that is unknown.

        A socket that no process holds has no inode, and may show root's uid.
        """
        return self.uid if self.inode and not _may_be_anyone(self.uid) else None


def client_owner(client: Address, server: Address) -> int | None:
    """Gives the uid that holds the client's end of a connection, or None if it is unknown."""
    found = _find_connected(_End.at(client), _End.at(server))
    return found.owner if found else None


def server_owner(client: Address, server: Address) -> int | None:
    """Gives the uid that holds the server's end, which must be on this machine, or None."""
    found = _find_connected(_End.at(server), _End.at(client))
    if not found or (not found.inode and found.state in (_ESTABLISHED, _SYN_RECV)):
        return listener_owner(server)  # it has not accepted the connection yet
    return found.owner


def listener_owner(address: Address) -> int | None:
    """Gives the uid that would get a connection to this address of this machine."""
    end = _End.at(address)
    end = end._replace(ip=_LOOPBACK_FOR.get(end.ip, end.ip))  # as `connect` does
    anyone = _End(_ANY_IPV4 if end.is_ipv4 else _ANY_IPV6, 0)
    if not (found := _ask_sock_diag(end, anyone)):
        listeners = {own.ip: each for own, _, each in _listed(end.port) if each.state == _LISTEN}
        found = listeners.get(end.ip) or listeners.get(anyone.ip) or listeners.get(_ANY_IPV6)
    return found.owner if found else None


def is_this_machine(address: Address) -> bool:
    """Says whether an address is one of this machine's.

    Only this machine's own addresses can be bound. In doubt, the answer is yes.
    """
    end = _End.at(address)
    if end.ip in _LOOPBACK_FOR.values():
        return True
    if end.is_ipv4:
        family, address = socket.AF_INET, (socket.inet_ntoa(end.ip[12:]), 0)
    else:
        family, address = socket.AF_INET6, (address[0], 0, *address[2:])
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind(address)
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL
    return True


def is_established(connection: socket.socket) -> bool:
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _ESTABLISHED


def describe_user(uid: int) -> str:
    import pwd

    try:
        return f"{pwd.getpwuid(uid).pw_name} (uid {uid})"
    except KeyError:
        return f"uid {uid}"


def _find_connected(own: _End, other: _End) -> _Socket | None:
    found = _ask_sock_diag(own, other) or next(
        (each for *ends, each in _listed(own.port) if ends == [own, other]), None
    )
    # Where there is no such connection, sock_diag answers with a listener on that port.
    return found if found and found.state != _LISTEN else None


def _ask_sock_diag(own: _End, other: _End) -> _Socket | None:
    family, start = (socket.AF_INET, 12) if own.is_ipv4 else (socket.AF_INET6, 0)
    # This is struct inet_diag_req_v2, whose ports and addresses are in network order.
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
    request += struct.pack("!HH16s16s", own.port, other.port, own.ip[start:], other.ip[start:])
    request += struct.pack("=III", _LOOPBACK_INTERFACE, _NO_COOKIE, _NO_COOKIE)
    header = struct.pack("=IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.setblocking(False)  # the answer is there by the time that `send` returns
            kernel.connect((0, 0))  # so that no other process can answer
            kernel.send(header + request)
            kind, *fields = _DIAG_REPLY.unpack_from(kernel.recv(4096))
    except (OSError, struct.error):
        return None
    return _Socket(*fields) if kind == _SOCK_DIAG_BY_FAMILY else None


def _listed(port: int) -> Iterator[tuple[_End, _End, _Socket]]:
    """Yields the sockets whose own end has this port, each with both of its ends."""
    suffix = f":{port:04X}"
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for row in (line.split() for line in lines if suffix in line):
                if row[1].endswith(suffix):
                    found = _Socket(int(row[3], 16), int(row[7]), int(row[9]))
                    yield _parse_end(row[1]), _parse_end(row[2]), found


def _parse_end(text: str) -> _End:
    """Parses one end of a connection from /proc/net.

    The address is printed as 32-bit words in this machine's byte order.
    """
    words, _, port = text.partition(":")
    count = len(words) // 8
    ip = struct.pack(f"={count}I", *struct.unpack(f"!{count}I", bytes.fromhex(words)))
    return _End(_IPV4_PREFIX + ip if count == 1 else ip, int(port, 16))


def _may_be_anyone(uid: int) -> bool:
    """Says whether a uid may stand for any user.

    A user namespace shows all the users that it does not map under one uid.
    """
    if uid != _OVERFLOW_UID:
        return False
    with contextlib.suppress(FileNotFoundError), open("/proc/self/uid_map") as ranges:
        return sum(int(line.split()[2]) for line in ranges) < 0xFFFFFFFF
    return False
