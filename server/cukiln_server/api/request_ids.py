"""Gives each request an id, which goes in its reply and in all that is logged on its behalf."""

import logging
import random
import re
import time
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cukiln_server.headers import headers_of

logger = logging.getLogger("cukiln.server")

_ID_HEADER = "x-request-id"
ARRIVAL = "cukiln.arrival"  # in the scope: a time.monotonic()
_USABLE_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_request_id: ContextVar[str] = ContextVar("request_id", default="")


class IdentifyRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        for name in ("cukiln.server", "cukiln.store"):
            logging.getLogger(name).addFilter(_add_request_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ARRIVAL] = time.monotonic()
        given = headers_of(scope).get(_ID_HEADER, "")
        request_id = given if _USABLE_ID.fullmatch(given) else random.randbytes(8).hex()
        _request_id.set(request_id)
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                id_header = _ID_HEADER.encode(), request_id.encode()
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if logger.isEnabledFor(logging.INFO):
                _log(scope, status)


def _log(scope: Scope, status: int) -> None:
    method, path = scope["method"], scope["path"]
    seconds = round(time.monotonic() - scope[ARRIVAL], 6)
    fields = {"method": method, "path": path, "status": status, "seconds": seconds}
    logger.info("%s %r %d", method, path, status, extra={"fields": fields})


def _add_request_id(record: logging.LogRecord) -> bool:
    record.request_id = _request_id.get()
    return True
