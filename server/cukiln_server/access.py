"""Who may do what. Tokens are held in memory, so that no request waits for SQL."""

import asyncio
import contextlib
from collections.abc import Iterable

from fastapi import HTTPException, Request
from sqlalchemy.exc import SQLAlchemyError
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.roles import ROLES, Role
from cukiln_server.headers import headers_of
from cukiln_server.tokens import Tokens, digest_of

OPEN_PATHS = ("/healthz", "/readyz")
_REFRESH_SECONDS = 1.0


class Keyring:
    def __init__(self, tokens: Tokens, is_required: bool) -> None:
        self._tokens = tokens
        self.is_required = is_required
        self._load()

    @property
    def locks_everyone_out(self) -> bool:
        return self.is_required and not self._roles

    def role_of(self, authorization: str) -> Role | None:
        scheme, _, secret = authorization.partition(" ")
        role = self._roles.get(digest_of(secret.strip())) if scheme.lower() == "bearer" else None
        return role or (None if self.is_required else "compile")

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with contextlib.suppress(SQLAlchemyError):  # nothing can be revoked while SQL is down
                await asyncio.to_thread(self._load)

    def _load(self) -> None:
        self._roles = {token.sha256: token.role for token in self._tokens.all()}


class RequireToken:
    """In front of every route, so that a new one cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, keyring: Keyring, page_paths: Iterable[str]) -> None:
        self._app = app
        self._open_paths = {*OPEN_PATHS, *page_paths}
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = headers_of(scope).get("authorization", "")
        scope["auth"] = self._keyring.role_of(authorization)
        reply = self._app
        if not (scope["auth"] or scope["path"] in self._open_paths):
            problem = "the token is unknown or revoked" if authorization else "a token is needed"
            detail = f"{problem}; set CUKILN_TOKEN to one from `cukiln token create`"
            reply = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        await reply(scope, receive, send)


def require_role(http: Request, least: Role) -> None:
    if ROLES.index(http.auth) < ROLES.index(least):
        raise HTTPException(403, f"this needs a token with the role {least}")


def require_operator(http: Request) -> None:
    """An admin; or anyone, on a server that trusts its whole machine."""
    require_role(http, "admin" if http.app.state.keyring.is_required else "compile")
