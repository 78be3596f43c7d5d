"""Who may do what. Tokens are held in memory, so that no request waits for SQL."""

import asyncio
import contextlib

from fastapi import HTTPException, Request
from sqlalchemy.exc import SQLAlchemyError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.roles import ROLES, Role
from cukiln_server.tokens import Tokens, digest_of

OPEN_PATHS = ("/healthz", "/readyz")
_REFRESH_SECONDS = 1.0


class Keyring:
    def __init__(self, tokens: Tokens, is_required: bool) -> None:
        self._tokens = tokens
        self._role_of_strangers: Role | None = None if is_required else "compile"
        self._load()

    @property
    def locks_everyone_out(self) -> bool:
        return not (self._roles or self._role_of_strangers)

    def role_of(self, authorization: str) -> Role | None:
        scheme, _, secret = authorization.partition(" ")
        role = self._roles.get(digest_of(secret.strip())) if scheme.lower() == "bearer" else None
        return role or self._role_of_strangers

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with contextlib.suppress(SQLAlchemyError):  # nothing can be revoked while SQL is down
                await asyncio.to_thread(self._load)

    def _load(self) -> None:
        self._roles = {token.sha256: token.role for token in self._tokens.all()}


class RequireToken:
    """In front of every route, so that a new one cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = Headers(scope=scope).get("authorization", "")
        scope["auth"] = self._keyring.role_of(authorization)
        reply = self._app
        if not (scope["auth"] or scope["path"] in OPEN_PATHS):
            problem = "the token is unknown or revoked" if authorization else "a token is needed"
            detail = f"{problem}; set CUKILN_TOKEN to one from `cukiln token create`"
            reply = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        await reply(scope, receive, send)


def require_role(http: Request, least: Role) -> None:
    if ROLES.index(http.auth) < ROLES.index(least):
        raise HTTPException(403, f"this needs a token with the role {least}")
