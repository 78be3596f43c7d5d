"""One HTTP/1.1 connection, which h11 writes and parses. Its faults are OSErrors.

Even a program with only local hits sends one report, so the library must be quick to import. An
import and one POST take 12 ms of CPU with h11, 17 with http.client and 115 with httpx. httptools
is quicker still, but it is compiled, so `cukiln run` could not lend it to another Python.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

import h11

from cukiln_core.limits import SILENCE_SECONDS

if TYPE_CHECKING:
    from ssl import SSLContext

_MAX_HEAD_BYTES = _PIECE_BYTES = 1 << 16
# A body must keep up this pace, so that a trickle cannot hold a program for long.
_SLOWEST_BYTES_PER_SECOND = 50_000

_Made = TypeVar("_Made")


class CutShort(ConnectionError):
    """The connection ended before the reply did."""

    def __init__(self) -> None:
        super().__init__("the reply was cut short")


class Reply:
    """A reply whose body is read as it arrives. The names of its headers are in lower case."""

    def __init__(self, head: h11.Response, pieces: Iterator[bytes]) -> None:
        self.status, self.reason = head.status_code, head.reason.decode("latin-1")
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        self._pieces = pieces
        self._unread = bytearray()

    def read_line(self, max_bytes: int) -> bytes:
        started = time.monotonic()
        while b"\n" not in self._unread and self._receive(max_bytes, started):
            pass
        line, is_whole, self._unread = self._unread.partition(b"\n")
        if not (line or is_whole):  # A proxy may end the body tidily when it gives up.
            raise CutShort
        return bytes(line)

    def read(self, size: int) -> bytes:
        started = time.monotonic()
        while len(self._unread) < size:
            if not self._receive(size, started):
                raise CutShort
        with memoryview(self._unread) as unread:
            content = bytes(unread[:size])
        del self._unread[:size]
        return content

    def read_rest(self, max_bytes: int) -> bytes:
        started = time.monotonic()
        while self._receive(max_bytes, started):
            pass
        return bytes(self._unread)

    def _receive(self, max_bytes: int, started: float) -> bool:
        """Waits for more of the body, and returns False at its end."""
        if len(self._unread) > max_bytes:
            raise OSError(f"the reply is longer than {max_bytes} bytes")
        if self._unread:
            _check_deadline(
                started + SILENCE_SECONDS + len(self._unread) / _SLOWEST_BYTES_PER_SECOND
            )
        self._unread += (piece := next(self._pieces, b""))
        return bool(piece)


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        self._socket: socket.socket | _TlsInsideTls = connected
        self._protocol = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)

    def start_tls(self, context: "SSLContext", host: str, timeout: float) -> None:
        """Begins anew under TLS, with the peer or with the far end of its tunnel."""
        assert isinstance(self._socket, socket.socket)
        self._socket.settimeout(timeout)
        if isinstance(self._socket, context.sslsocket_class):
            self._socket = _TlsInsideTls(self._socket, context, host.encode())
        else:
            self._socket = context.wrap_socket(self._socket, server_hostname=host.encode())
        self._protocol = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes, silence: float
    ) -> Reply:
        """Returns once the reply's head has come. The peer may be silent for `silence` seconds."""
        request = h11.Request(method=method, target=target, headers=[*headers.items()])
        events = (request, h11.Data(data=body), h11.EndOfMessage())
        unsent = memoryview(b"".join(self._protocol.send(event) or b"" for event in events))
        self._socket.settimeout(silence)
        with contextlib.suppress(ConnectionError):  # A peer may refuse a body, and say why.
            while unsent:  # `sendall` would count the timeout over the whole of a large body.
                unsent = unsent[self._socket.send(unsent) :]
        deadline = time.monotonic() + 2 * silence
        while not isinstance(head := self._next_event(deadline), h11.Response):
            pass  # It was an interim reply.
        return Reply(head, self._body(silence))

    def prepare_for_reuse(self) -> bool:
        """Returns False unless the whole reply was read and the peer will take another request."""
        if set(self._protocol.states.values()) != {h11.DONE} or any(self._protocol.trailing_data):
            return False
        self._protocol.start_next_cycle()
        return True

    def close(self) -> None:
        self._socket.close()

    def _body(self, silence: float) -> Iterator[bytes]:
        while isinstance(event := self._next_event(time.monotonic() + 2 * silence), h11.Data):
            yield event.data

    def _next_event(self, deadline: float) -> object:
        has_ended = False
        try:
            while (event := self._protocol.next_event()) is h11.NEED_DATA:
                # h11 would wait for a whole head, which another kind of server never sends.
                is_head = self._protocol.their_state is h11.SEND_RESPONSE
                if is_head and not b"HTTP/".startswith(self._protocol.trailing_data[0][:5]):
                    raise OSError("the reply is not HTTP")
                _check_deadline(deadline)
                self._protocol.receive_data(piece := self._socket.recv(_PIECE_BYTES))
                has_ended = not piece
        except ConnectionResetError as error:
            raise CutShort from error
        except h11.RemoteProtocolError as error:
            if has_ended:
                raise CutShort from error
            raise OSError(f"the reply is not valid HTTP ({error!s:.100})") from error
        return event


class _TlsInsideTls:
    """Reaches an https:// server through an https:// proxy. `wrap_socket` cannot be nested."""

    def __init__(self, outer: socket.socket, context: "SSLContext", host: bytes) -> None:
        import ssl

        self._outer, self._incoming, self._outgoing = outer, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._inner = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._needs_input = ssl.SSLWantReadError
        self.settimeout, self.close = outer.settimeout, outer.close
        self._run(self._inner.do_handshake)

    def send(self, data: memoryview) -> int:
        return self._run(lambda: self._inner.write(data[:_PIECE_BYTES]))

    def recv(self, size: int) -> bytes:
        with contextlib.suppress(CutShort):
            return self._run(lambda: self._inner.read(size))
        return b""

    def _run(self, step: Callable[[], _Made]) -> _Made:
        """Carries encrypted bytes both ways until `step` succeeds."""
        deadline = time.monotonic() + 2 * (self._outer.gettimeout() or 0)
        while True:
            with contextlib.suppress(self._needs_input):
                made = step()
                self._outer.sendall(self._outgoing.read())
                return made
            self._outer.sendall(self._outgoing.read())
            _check_deadline(deadline)
            if not self._incoming.write(self._outer.recv(_PIECE_BYTES)):
                raise CutShort


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError("the reply is arriving too slowly")
