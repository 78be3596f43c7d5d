"""What every request must pass, ahead of all routes, so that a new one cannot be left open."""

from collections.abc import Iterable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.protocol import PROTOCOL, PROTOCOL_HEADER, mismatch
from cukiln_server.access import Keyring
from cukiln_server.forgery import forgery_in
from cukiln_server.headers import headers_of

HEALTH_PATHS = ("/healthz", "/readyz")
_PROTOCOL_HEADER = PROTOCOL_HEADER.lower()


class Guards:
    def __init__(self, keyring: Keyring, page_paths: Iterable[str]) -> None:
        self.keyring = keyring
        self._open_paths = {*HEALTH_PATHS, *page_paths}

    def refusal(self, scope: Scope) -> JSONResponse | None:
        """None for a request that may go on. Its role, if it has one, is then `scope["auth"]`."""
        headers, path = headers_of(scope), scope["path"]
        # Where tokens are required, a proxy on this machine may pass on any Host.
        if forgery := forgery_in(headers, path, loopback_only=not self.keyring.is_required):
            return JSONResponse({"detail": forgery}, 403)
        if (theirs := headers.get(_PROTOCOL_HEADER, "1")) != PROTOCOL:
            return JSONResponse({"detail": mismatch(theirs, PROTOCOL)}, 400)
        scope["auth"] = self.keyring.role_of(authorization := headers.get("authorization", ""))
        if scope["auth"] or path in self._open_paths:
            return None
        problem = "the token is unknown or revoked" if authorization else "a token is needed"
        detail = f"{problem}; set CUKILN_TOKEN to one from `cukiln token create`"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            await (self.refusal(scope) or app)(scope, receive, send)

        return guarded
