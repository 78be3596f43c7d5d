"""What every request must pass, ahead of all endpoints, so that a new one cannot be left open."""

from collections.abc import Iterable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.protocol import PROTOCOL, PROTOCOL_HEADER, mismatch
from cukiln_server.auth.csrf import csrf_problem
from cukiln_server.auth.owner import is_from_owner
from cukiln_server.auth.token_cache import TokenCache
from cukiln_server.headers import headers_of, job_label_of

HEALTH_PATHS = ("/healthz", "/readyz")
_PROTOCOL_HEADER = PROTOCOL_HEADER.lower()
_NOT_THE_OWNER = (
    "this server belongs to another user, who can share it by starting it with --require-tokens"
)


class Guards:
    def __init__(self, app: ASGIApp, token_cache: TokenCache, page_paths: Iterable[str]) -> None:
        self._app = app
        self._token_cache = token_cache
        self._page_paths = {*page_paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        """Gives the refusal, or None for a request that may go on. Its token is then `user`."""
        headers, path = headers_of(scope), scope["path"]
        # Where tokens are required, a proxy on this machine may pass on any Host.
        is_private, is_page = not self._token_cache.is_required, path in self._page_paths
        # Not even with a token, since the worker of such a server may run jobs unconfined.
        if is_private and not (is_from_owner(scope) or path in HEALTH_PATHS):
            return JSONResponse({"detail": _NOT_THE_OWNER}, 403)
        if problem := csrf_problem(headers, is_page, loopback_only=is_private):
            return JSONResponse({"detail": problem}, 403)
        if (theirs := headers.get(_PROTOCOL_HEADER, PROTOCOL)) != PROTOCOL:
            return JSONResponse({"detail": mismatch(theirs, PROTOCOL)}, 400)
        if is_page or path in HEALTH_PATHS:
            return None
        authorization = headers.get("authorization", "")
        if not (token := self._token_cache.identify(authorization)):
            problem = (
                "the token is unknown, expired or revoked" if authorization else "a token is needed"
            )
            detail = f"{problem}; set CUKILN_TOKEN to one from `cukiln token create`"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        scope["user"] = token
        if token.job_prefix and not job_label_of(scope).startswith(token.job_prefix):
            detail = f"with this token, CUKILN_JOB must begin with {token.job_prefix}"
            return JSONResponse({"detail": detail}, 403)
        return None
