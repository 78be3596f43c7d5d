"""Answers hits ahead of FastAPI, whose routing takes longer than all else that they need."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

from cukiln_core.keys import SourceKey
from cukiln_server.counting import count_answer
from cukiln_server.farm import Farm
from cukiln_server.headers import BINARY

ENTRIES_PATH = "/v1/entries/"
_LOOKUP = re.compile(ENTRIES_PATH + "([0-9a-f]{64})")


class ServeHits:
    """Goes behind the guards."""

    def __init__(self, app: ASGIApp, farm: Farm) -> None:
        self._app = app
        self._farm = farm

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lookup = _LOOKUP.fullmatch(scope["path"]) if scope["method"] == "GET" else None
        if not (lookup and (answer := await self._farm.store.answer(SourceKey(lookup[1])))):
            await self._app(scope, receive, send)
            return
        count_answer(self._farm, scope, lookup[1], "hit")
        headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})
