"""An HTTP reply, read as it arrives. Faults are OSErrors."""

import time
from collections.abc import Iterator, Mapping

from cukiln_core.limits import SILENCE_SECONDS

# A body must keep up this pace, so that a trickle cannot hold a program for long.
_SLOWEST_BYTES_PER_SECOND = 50_000


class CutShort(ConnectionError):
    """The connection ended before the reply did."""

    def __init__(self) -> None:
        super().__init__("the reply was cut short")


class Reply:
    def __init__(
        self, status: int, reason: str, headers: Mapping[str, str], pieces: Iterator[bytes]
    ) -> None:
        self.status, self.reason = status, reason
        self.headers = headers  # by lower-case name
        self._pieces = pieces
        self._unread = bytearray()

    def read_line(self, max_bytes: int) -> bytes:
        started = time.monotonic()
        while b"\n" not in self._unread and self._receive(max_bytes, started):
            pass
        line, is_whole, self._unread = self._unread.partition(b"\n")
        if not (line or is_whole):  # a proxy may end the body tidily when it gives up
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
        """False at the end of the body."""
        if len(self._unread) > max_bytes:
            raise OSError(f"the reply is longer than {max_bytes} bytes")
        allowed = SILENCE_SECONDS + len(self._unread) / _SLOWEST_BYTES_PER_SECOND
        if self._unread and time.monotonic() - started > allowed:
            raise TimeoutError("the reply is arriving too slowly")
        try:
            self._unread += (piece := next(self._pieces, b""))
        except ConnectionResetError as reset:
            raise CutShort from reset
        return bool(piece)
