"""Answers a hit from memory ahead of FastAPI, whose routing takes longer than all the rest."""

import time
from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.keys import SourceKey
from cukiln_core.limits import MAX_JOB_LENGTH
from cukiln_core.protocol import JOB_HEADER
from cukiln_core.replies import Outcome
from cukiln_server.farm import Farm
from cukiln_server.headers import headers_of
from cukiln_server.request_ids import ARRIVAL

BINARY = "application/octet-stream"
ENTRIES_PATH = "/v1/entries/"


class ServeHits:
    def __init__(self, app: ASGIApp, farm: Farm) -> None:
        self._app = app
        self._farm = farm

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = SourceKey(scope["path"].removeprefix(ENTRIES_PATH))
        if scope["method"] != "GET" or not (answer := self._farm.store.remembered(key)):
            await self._app(scope, receive, send)
            return
        count_answer(self._farm, scope, key, "hit")
        headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})


def count_answer(farm: Farm, scope: Scope, key: str, outcome: Outcome) -> None:
    farm.ledger.count_answer(outcome, job_of(scope), key, time.monotonic() - scope[ARRIVAL])


def job_of(scope: Scope) -> str:
    return unquote(headers_of(scope).get(JOB_HEADER.lower(), ""))[:MAX_JOB_LENGTH].replace(
        "\0", "?"
    )
