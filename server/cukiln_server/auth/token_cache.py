"""Who may do what. Tokens are held in memory, so that no request waits for SQL."""

import asyncio
import math
import time

from fastapi import HTTPException, Request
from sqlalchemy.exc import SQLAlchemyError

from cukiln_core.protocol import ROLES, Role
from cukiln_core.writers import OWNER, token_writer
from cukiln_server.background import Outage
from cukiln_server.db.threads import in_sql_thread
from cukiln_server.db.tokens import Token, Tokens, digest_of

_REFRESH_SECONDS = 1.0
ANONYMOUS = Token("", "", "compile", 0)


class TokenCache:
    def __init__(self, tokens: Tokens, is_required: bool) -> None:
        self._tokens = tokens
        self.is_required = is_required
        self._by_digest: dict[str, Token] = {}
        self._load()

    @property
    def locks_everyone_out(self) -> bool:
        return self.is_required and not self._by_digest

    @property
    def has_an_uploader(self) -> bool:
        now, tokens = time.time(), self._by_digest.values()
        is_live = (each.is_uploader and now < (each.expires_at or math.inf) for each in tokens)
        return not self.is_required or any(is_live)

    def identify(self, authorization: str) -> Token | None:
        scheme, _, secret = authorization.partition(" ")
        token = self._by_digest.get(digest_of(secret.strip()))
        if token and scheme.lower() == "bearer" and time.time() < (token.expires_at or math.inf):
            return token
        return None if self.is_required else ANONYMOUS

    async def keep_refreshing(self) -> None:
        outage = Outage("tokens cannot be read, so none is added or revoked", SQLAlchemyError)
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with outage:
                await in_sql_thread(self._load)

    def _load(self) -> None:
        self._by_digest = {token.sha256: token for token in self._tokens.all()}


def has_role(token: Token, least: Role) -> bool:
    return ROLES.index(token.role) >= ROLES.index(least)


def require_role(http: Request, least: Role) -> None:
    if not has_role(http.user, least):
        raise HTTPException(403, f"this needs a token with the role {least}")


def require_trusted(http: Request, least: Role) -> None:
    """Requires the role and a trusted token, for what reaches beyond the caller's job labels."""
    require_role(http, least)
    if http.user.job_prefix:
        raise HTTPException(403, "an untrusted token may not do this")


def is_operator(http: Request) -> bool:
    """Says whether the caller is an admin, or the owner of a server that requires no tokens."""
    least: Role = "admin" if http.app.state.token_cache.is_required else "compile"
    return has_role(http.user, least) and not http.user.job_prefix


def writer_of(http: Request) -> str | None:
    """Gives the name that the caller's uploads bear, or None if it may not upload."""
    if http.user.is_uploader:
        return token_writer(http.user.name)
    return OWNER if not http.app.state.token_cache.is_required and is_operator(http) else None


def require_writer(http: Request) -> str:
    if not (writer := writer_of(http)):
        raise HTTPException(403, "this needs a token from `cukiln token create NAME --upload`")
    return writer


def needs_no_worker(http: Request) -> bool:
    """Says whether uploads alone make this a working cache.

    A server's own worker must still run.
    """
    state = http.app.state
    return not state.components.settings.workers and bool(state.token_cache.has_an_uploader)


def require_unrevoked(http: Request) -> None:
    """Checks the token again, since a slow request could outlast it and the purge that follows."""
    if http.app.state.token_cache.identify(http.headers.get("authorization", "")) != http.user:
        raise HTTPException(401, "the token has expired or been revoked")


def require_operator(http: Request) -> None:
    if not is_operator(http):
        raise HTTPException(403, "this needs a token with the role admin")
