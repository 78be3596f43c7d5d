"""Tokens in SQL, where only their hashes are kept. Every method blocks."""

import hashlib
import secrets
import time
from typing import Any, NamedTuple

import sqlalchemy as sa

from cukiln_core.errors import ConfigurationError
from cukiln_core.protocol import Role
from cukiln_server.db.tables import tokens


class Token(NamedTuple):
    name: str
    sha256: str
    role: Role
    created_at: float
    expires_at: float | None = None
    job_prefix: str | None = None  # an untrusted token has this and the next
    max_jobs: int | None = None
    may_upload: bool = False

    @property
    def is_uploader(self) -> bool:
        """Says whether it may upload.

        Whatever its row says, a reader or an untrusted token may not upload.
        """
        return self.may_upload and self.role != "read" and not (self.job_prefix or self.max_jobs)


def digest_of(secret: str) -> str:
    # A slow hash would add nothing: a secret is 256 random bits.
    return hashlib.sha256(secret.encode()).hexdigest()


class Tokens:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def create(self, name: str, role: Role, **limits: Any) -> str:
        secret = f"cukiln_{secrets.token_urlsafe(32)}"
        token = Token(name, digest_of(secret), role, time.time(), **limits)
        if token.may_upload and not token.is_uploader:
            raise ConfigurationError("a read token or an untrusted one cannot have --upload")
        try:
            with self._engine.begin() as connection:
                connection.execute(tokens.insert(), token._asdict())
        except sa.exc.IntegrityError:
            raise ConfigurationError(f"there is already a token named {name}") from None
        return secret

    def revoke(self, name: str) -> None:
        with self._engine.begin() as connection:
            if not connection.execute(tokens.delete().where(tokens.c.name == name)).rowcount:
                raise ConfigurationError("no token has that name; `cukiln token list` names them")

    def all(self) -> list[Token]:
        with self._engine.connect() as connection:
            return [Token(*row) for row in connection.execute(tokens.select().order_by("name"))]
