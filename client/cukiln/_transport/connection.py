"""One HTTP/1.1 connection: a request out, and its reply as it arrives. Faults are OSErrors.

Only a launch uses it, because importing httpx or http.client takes longer than a whole hit.
"""

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from cukiln._transport.ownership import require_own_server
from cukiln._transport.reply import CutShort, Reply
from cukiln_core.limits import MIB

if TYPE_CHECKING:
    from ssl import SSLContext

_MAX_LINE = 1 << 16
_MAX_HEADERS = 100
_MAX_INTERIM_REPLIES = 5


class Connection:
    def __init__(self, address: tuple[Any, ...], timeout: float, has_token: bool) -> None:
        """`address` is one of those that `socket.getaddrinfo` gives."""
        family, kind, protocol, _, endpoint = address
        with contextlib.ExitStack() as on_error:
            self._socket = on_error.enter_context(socket.socket(family, kind, protocol))
            self._socket.settimeout(timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._socket.connect(endpoint)
            if not has_token:
                require_own_server(self._socket)
            self._stream = self._socket.makefile("rb")
            on_error.pop_all()

    def start_tls(self, context: "SSLContext", host: str) -> None:
        self._stream.close()
        self._socket = context.wrap_socket(self._socket, server_hostname=host)
        self._stream = self._socket.makefile("rb")

    def send(self, start: str, headers: Mapping[str, str], body: bytes, silence: float) -> Reply:
        """`start` is the method and the target. No text may hold a line break."""
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        unsent = memoryview(f"{start} HTTP/1.1\r\n{head}\r\n".encode() + body)
        self._socket.settimeout(silence)
        self._silence, self.is_reusable = silence, False
        while unsent:  # sendall would count the timeout over the whole of a large body
            unsent = unsent[self._socket.send(unsent) :]
        return self._read_reply()

    def close(self) -> None:
        self._stream.close()
        self._socket.close()

    def _read_reply(self) -> Reply:
        self._begin_a_part()
        for _ in range(_MAX_INTERIM_REPLIES):
            version, _space, rest = self._line().partition(" ")
            if version not in ("HTTP/1.0", "HTTP/1.1"):
                raise OSError("the reply is not HTTP")
            status, headers = _number(rest[:3], base=10), self._fields()
            if status >= 200:
                break
        stays_open = version == "HTTP/1.1" and headers.get("connection", "").lower() != "close"
        return Reply(status, rest[4:], headers, self._body(headers, stays_open))

    def _body(self, headers: Mapping[str, str], stays_open: bool) -> Iterator[bytes]:
        if headers.get("transfer-encoding", "").lower() == "chunked":
            self._begin_a_part()
            while size := _number(self._line().partition(";")[0], base=16):
                yield from self._exactly(size)
                self._begin_a_part()
                if self._line():
                    raise OSError("a chunk of the reply is longer than it said")
            self._fields()
        elif "content-length" in headers:
            yield from self._exactly(_number(headers["content-length"], base=10))
        else:
            stays_open = False
            yield from iter(self._stream.read1, b"")
        self.is_reusable = stays_open

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self._stream.read1(min(size, MIB))):
                raise CutShort
            size -= len(piece)
            yield piece

    def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        for _ in range(_MAX_HEADERS):
            if not (line := self._line()):
                return fields
            name, _colon, value = line.partition(":")
            fields[name.lower()] = value.strip()
        raise OSError(f"the reply has over {_MAX_HEADERS} headers")

    def _line(self) -> str:
        line = b""
        while not line.endswith(b"\n"):
            if len(line) > _MAX_LINE or not (arrived := self._stream.peek(1)):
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
