"""Answers lookups ahead of FastAPI, whose routing takes longer than all else that a hit needs."""

import re
import time
from typing import cast

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.replies import Outcome
from cukiln_core.requests import KEY_PATTERN, Key
from cukiln_server.api.components import Components
from cukiln_server.api.request_ids import ARRIVAL
from cukiln_server.db.misses import Miss
from cukiln_server.db.working_sets import Owner
from cukiln_server.headers import BINARY, job_label_of
from cukiln_store.shared_cache import read_result

ENTRIES_PATH = "/v1/entries/"
_LOOKUP = re.compile(f"{ENTRIES_PATH}({KEY_PATTERN})")


class ServeHits:
    """Answers a lookup that hits, and passes on all else. The guards come before it."""

    def __init__(self, app: ASGIApp, components: Components) -> None:
        self._app = app
        self._components = components

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lookup = _LOOKUP.fullmatch(scope["path"]) if scope["method"] == "GET" else None
        if not (lookup and (cached := await read_result(self._components.cache, Key(lookup[1])))):
            await self._app(scope, receive, send)
            return
        count_result(self._components, scope, lookup[1], None)
        headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % len(cached))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": cached})


def count_result(
    components: Components, scope: Scope, key: str, miss: Miss | None, seconds_before: float = 0
) -> None:
    """Counts an answered request.

    Without a `miss` it is a hit. `seconds_before` is what the client had already waited.
    """
    seconds, label = seconds_before + time.monotonic() - scope[ARRIVAL], job_label_of(scope)
    outcome, is_a_use = cast(Outcome, miss.outcome if miss else "hit"), adds_uses(components, scope)
    components.write_buffer.count_result(outcome, label, key, seconds, is_a_use, miss)
    if miss:
        components.write_buffer.record_releases(components.registry.toolchains)


def adds_uses(components: Components, scope: Scope) -> bool:
    """Says whether this caller's requests count as uses.

    Uses decide what is exported and prewarmed, so a reader adds none but to its own labels.
    """
    if (token := scope["user"]).job_prefix:
        components.write_buffer.distrust(job_label_of(scope))
    return bool(token.job_prefix or token.role != "read")


def owner_of(http: Request, program: str) -> Owner:
    return Owner(http.user.sha256, program, job_label_of(http.scope))
