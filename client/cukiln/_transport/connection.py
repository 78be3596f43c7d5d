"""One HTTP/1.1 connection: a request out, and its reply as it arrives. Faults are OSErrors.

Not http.client, whose import (email, ssl) takes longer than all the rest of a drop-in's hit.
"""

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping
from io import BufferedReader
from typing import TYPE_CHECKING, Any

from cukiln_core.limits import MIB, SILENCE_SECONDS

if TYPE_CHECKING:
    from ssl import SSLContext

_LONGEST_LINE = 1 << 16
_MOST_HEADERS = 100
_MOST_INTERIM_REPLIES = 5
# A body must keep up this pace, so that a trickle cannot hold a program for long.
_SLOWEST_BYTES_PER_SECOND = 50_000


class CutShort(ConnectionError):
    """The connection ended before the reply did."""

    def __init__(self) -> None:
        super().__init__("the reply was cut short")


class Connection:
    def __init__(self, address: tuple[Any, ...], timeout: float) -> None:
        """`address` is one of those that `socket.getaddrinfo` gives."""
        family, kind, protocol, _, endpoint = address
        with contextlib.ExitStack() as on_error:
            self._socket = on_error.enter_context(socket.socket(family, kind, protocol))
            self._socket.settimeout(timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._socket.connect(endpoint)
            self._stream = self._socket.makefile("rb")
            on_error.pop_all()

    def start_tls(self, context: "SSLContext", host: str) -> None:
        self._stream.close()
        self._socket = context.wrap_socket(self._socket, server_hostname=host)
        self._stream = self._socket.makefile("rb")

    def send(self, start: str, headers: Mapping[str, str], body: bytes, silence: float) -> "Reply":
        """`start` is the method and the target. No text may hold a line break."""
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        unsent = memoryview(f"{start} HTTP/1.1\r\n{head}\r\n".encode() + body)
        self._socket.settimeout(silence)
        while unsent:  # sendall would count the timeout over the whole of a large body
            unsent = unsent[self._socket.send(unsent) :]
        return Reply(self._stream, silence)

    def close(self) -> None:
        self._stream.close()
        self._socket.close()


class Reply:
    def __init__(self, stream: BufferedReader, silence: float) -> None:
        self._stream = stream
        self._silence = silence
        self._begin_a_part()
        for _ in range(_MOST_INTERIM_REPLIES):
            version, _space, rest = self._line().partition(" ")
            if version not in ("HTTP/1.0", "HTTP/1.1"):
                raise OSError("the reply is not HTTP")
            self.status, self.reason = _number(rest[:3], base=10), rest[4:]
            self.headers = self._fields()  # by lower-case name
            if self.status >= 200:
                break
        self._stays_open = (
            version == "HTTP/1.1" and self.headers.get("connection", "").lower() != "close"
        )
        self.frees_the_connection = False
        self._pieces = self._body()
        self._unread = bytearray()

    def read_line(self, most_bytes: int) -> bytes:
        started = time.monotonic()
        while b"\n" not in self._unread and self._receive(most_bytes, started):
            pass
        line, is_whole, self._unread = self._unread.partition(b"\n")
        if not (line or is_whole):  # a proxy may end the body tidily when it gives up
            raise CutShort
        return bytes(line)

    def read_rest(self, most_bytes: int) -> bytes:
        started = time.monotonic()
        while self._receive(most_bytes, started):
            pass
        return bytes(self._unread)

    def _receive(self, most_bytes: int, started: float) -> bool:
        """False at the end of the body."""
        if len(self._unread) > most_bytes:
            raise OSError(f"the reply is longer than {most_bytes} bytes")
        allowed = SILENCE_SECONDS + len(self._unread) / _SLOWEST_BYTES_PER_SECOND
        if self._unread and time.monotonic() - started > allowed:
            raise TimeoutError("the reply is arriving too slowly")
        try:
            self._unread += (piece := next(self._pieces, b""))
        except ConnectionResetError as reset:
            raise CutShort from reset
        return bool(piece)

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("transfer-encoding", "").lower() == "chunked":
            self._begin_a_part()
            while size := _number(self._line().partition(";")[0], base=16):
                yield from self._exactly(size)
                self._begin_a_part()
                if self._line():
                    raise OSError("a chunk of the reply is longer than it said")
            self._fields()
        elif "content-length" in self.headers:
            yield from self._exactly(_number(self.headers["content-length"], base=10))
        else:
            self._stays_open = False
            yield from iter(self._stream.read1, b"")
        self.frees_the_connection = self._stays_open

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self._stream.read1(min(size, MIB))):
                raise CutShort
            size -= len(piece)
            yield piece

    def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            if not (line := self._line()):
                return fields
            name, _colon, value = line.partition(":")
            fields[name.lower()] = value.strip()
        raise OSError(f"the reply has over {_MOST_HEADERS} headers")

    def _line(self) -> str:
        line = b""
        while not line.endswith(b"\n"):
            if len(line) > _LONGEST_LINE or not (arrived := self._stream.peek(1)):
                raise CutShort
            if time.monotonic() > self._deadline:
                raise TimeoutError("the reply is arriving too slowly")
            line += self._stream.read(arrived.find(b"\n") + 1 or len(arrived))
        return line.decode("latin-1").strip()

    def _begin_a_part(self) -> None:
        """A head, or the lines around a chunk, get the longest silence and as long again."""
        self._deadline = time.monotonic() + 2 * self._silence


def _number(text: str, base: int) -> int:
    try:
        if (size := int(text, base)) >= 0:
            return size
    except ValueError:
        pass
    raise OSError("the reply gives a malformed number")
