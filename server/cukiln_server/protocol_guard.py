"""Names the protocol in each reply, and refuses a client that speaks another."""

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.protocol import PROTOCOL, PROTOCOL_HEADER, mismatch
from cukiln_server.headers import headers_of

IN_EVERY_REPLY = [(PROTOCOL_HEADER, PROTOCOL)]


class RefuseOtherProtocols:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        theirs, reply = headers_of(scope).get(PROTOCOL_HEADER.lower(), "1"), self._app
        if theirs != PROTOCOL:
            reply = JSONResponse({"detail": mismatch(theirs, PROTOCOL)}, 400)
        await reply(scope, receive, send)
