"""Who may do what. Tokens are held in memory, so that no request waits for SQL."""

import asyncio
import contextlib

from fastapi import HTTPException, Request
from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.protocol import ROLES, Role
from cukiln_server.db.tokens import Tokens, digest_of

_REFRESH_SECONDS = 1.0


class TokenCache:
    def __init__(self, tokens: Tokens, is_required: bool) -> None:
        self._tokens = tokens
        self.is_required = is_required
        self._roles: dict[str, Role] = {}
        self._load()

    @property
    def locks_everyone_out(self) -> bool:
        return self.is_required and not self._roles

    def identify(self, authorization: str) -> tuple[Role | None, str]:
        """The caller's role, and the SHA-256 of its token, which is empty if it has none."""
        scheme, _, secret = authorization.partition(" ")
        digest = digest_of(secret.strip())
        if scheme.lower() == "bearer" and digest in self._roles:
            return self._roles[digest], digest
        return None if self.is_required else "compile", ""

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with contextlib.suppress(SQLAlchemyError):  # nothing can be revoked while SQL is down
                await asyncio.to_thread(self._load)

    def _load(self) -> None:
        self._roles = {token.sha256: token.role for token in self._tokens.all()}


def require_role(http: Request, least: Role) -> None:
    if ROLES.index(http.auth) < ROLES.index(least):
        raise HTTPException(403, f"this needs a token with the role {least}")


def require_operator(http: Request) -> None:
    """An admin; or anyone, on a server that trusts its whole machine."""
    require_role(http, "admin" if http.app.state.token_cache.is_required else "compile")
