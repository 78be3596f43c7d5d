"""Limits what a connection may send, and how long it may wait, outside a request.

No setting of uvicorn does this: it never times out a head that has begun, nor a connection that has
sent nothing, and only its slower parser, h11, limits a head's size. So an asyncio protocol stands
in front of uvicorn's, and learns from the application when each request begins and ends.
"""

import asyncio
import time
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.limits import MAX_REQUEST_BYTES
from cukiln_server.headers import headers_of

MAX_HEAD_BYTES = 64 * 1024


class ConnectionLimits:
    """The application, with a `protocol` to pass to uvicorn."""

    def __init__(self, app: ASGIApp, inner_protocol: Any, idle_seconds: float) -> None:
        self._app = app
        self._inner_protocol, self._idle_seconds = inner_protocol, idle_seconds
        self._open: dict[tuple[Any, ...], _Connection] = {}  # by the addresses of both ends

    def protocol(self, **given: Any) -> asyncio.Protocol:
        return _Connection(self._inner_protocol(**given), self._open, self._idle_seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (connection := self._open.get((scope["client"], scope["server"]))):
            return await self._app(scope, receive, send)  # it has been closed already
        headers = headers_of(scope)
        most = 2 * MAX_REQUEST_BYTES if "transfer-encoding" in headers else 0
        connection.begin_request(int(headers.get("content-length", most)))
        try:
            await self._app(scope, receive, send)
        finally:
            connection.end_request()


class _Connection(asyncio.Protocol):
    def __init__(
        self, inner: asyncio.Protocol, open_ones: dict[Any, "_Connection"], idle_seconds: float
    ) -> None:
        self._inner, self._open, self._idle_seconds = inner, open_ones, idle_seconds
        self._loop = asyncio.get_running_loop()
        self._allowed_bytes = MAX_HEAD_BYTES
        self._requests, self._idle_since = 0, time.monotonic()

    def begin_request(self, body_bytes: int) -> None:
        self._allowed_bytes = body_bytes + MAX_HEAD_BYTES  # and the next request's head
        self._requests += 1

    def end_request(self) -> None:
        self._requests -= 1
        self._idle_since = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        ends = (transport.get_extra_info(end) or () for end in ("peername", "sockname"))
        self._addresses = tuple(tuple(end[:2]) for end in ends)
        self._open[self._addresses] = self
        self._timer = self._loop.call_later(self._idle_seconds, self._close_if_idle)
        self._inner.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._open.pop(self._addresses, None)
        self._timer.cancel()
        self._inner.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._allowed_bytes -= len(data)
        self._inner.data_received(data)
        if self._allowed_bytes < 0:  # unless a request begins with these very bytes
            self._loop.call_soon(self._close_if_over)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def _close_if_over(self) -> None:
        if self._allowed_bytes < 0:
            self._transport.abort()

    def _close_if_idle(self) -> None:
        idle = 0 if self._requests else time.monotonic() - self._idle_since
        if idle >= self._idle_seconds:
            self._transport.close()
        else:
            self._timer = self._loop.call_later(self._idle_seconds - idle, self._close_if_idle)
