"""Answers hits ahead of FastAPI, whose routing takes longer than all else that they need."""

import logging
import re
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.keys import SourceKey
from cukiln_server.counting import count_answer, job_of
from cukiln_server.farm import Farm
from cukiln_server.headers import BINARY, headers_of
from cukiln_server.request_ids import ARRIVAL, ID_HEADER

logger = logging.getLogger("cukiln.server")

LOOKUP = re.compile("/v1/entries/([0-9a-f]{64})")
ADMISSION = "cukiln.admission"
# How much longer a revoked token can work, beyond the keyring's own delay.
_ADMISSION_SECONDS = 0.25


class Admission(NamedTuple):
    """The guards have let a lookup with these headers pass, and would pass another."""

    headers: list[tuple[bytes, bytes]]
    until: float
    farm: Farm
    job: str


class ServeHits:
    """Goes behind every guard."""

    def __init__(self, app: ASGIApp, farm: Farm) -> None:
        self._app = app
        self._farm = farm

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lookup = LOOKUP.fullmatch(scope["path"]) if scope["method"] == "GET" else None
        if not (lookup and (answer := await self._farm.store.answer(SourceKey(lookup[1])))):
            await self._app(scope, receive, send)
            return
        count_answer(self._farm, scope, lookup[1], "hit")
        if ID_HEADER not in headers_of(scope) and not logger.isEnabledFor(logging.INFO):
            until = scope[ARRIVAL] + _ADMISSION_SECONDS
            scope[ADMISSION] = Admission(scope["headers"], until, self._farm, job_of(scope))
        headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})
