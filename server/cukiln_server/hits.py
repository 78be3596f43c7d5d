"""Answers hits ahead of FastAPI, and a connection's later hits ahead of ASGI.

Each of the two layers costs more than all else that a hit needs.
"""

import logging
import re
import time
from typing import NamedTuple
from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cukiln_core.keys import SourceKey
from cukiln_core.limits import MAX_JOB_LENGTH
from cukiln_core.protocol import JOB_HEADER
from cukiln_core.replies import Outcome
from cukiln_server.farm import Farm
from cukiln_server.headers import headers_of
from cukiln_server.request_ids import ARRIVAL, ID_HEADER, new_request_id

logger = logging.getLogger("cukiln.server")

BINARY = "application/octet-stream"

_LOOKUP = re.compile("/v1/entries/([0-9a-f]{64})")
_ADMISSION = "cukiln.admission"
# How much longer a revoked token can work, beyond the keyring's own delay.
_ADMISSION_SECONDS = 0.25
_HEAD = (
    f"HTTP/1.1 200 OK\r\n%scontent-type: {BINARY}\r\ncontent-length: %d\r\n{ID_HEADER}: %s\r\n\r\n"
).encode()


class _Admission(NamedTuple):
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
        lookup = _LOOKUP.fullmatch(scope["path"]) if scope["method"] == "GET" else None
        if not (lookup and (answer := await self._farm.store.answer(SourceKey(lookup[1])))):
            await self._app(scope, receive, send)
            return
        count_answer(self._farm, scope, lookup[1], "hit")
        if ID_HEADER not in headers_of(scope) and not logger.isEnabledFor(logging.INFO):
            until = scope[ARRIVAL] + _ADMISSION_SECONDS
            scope[_ADMISSION] = _Admission(scope["headers"], until, self._farm, job_of(scope))
        headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})


class RepeatHits(HttpToolsProtocol):
    """Answers from memory a request that differs only in its key from the connection's last."""

    def on_headers_complete(self) -> None:
        if not self._answer_at_once():
            super().on_headers_complete()

    def _answer_at_once(self) -> bool:
        last, arrival = self.cycle, time.monotonic()
        if not (last and last.response_complete and last.keep_alive) or self.flow.write_paused:
            return False
        admission = last.scope.get(_ADMISSION)
        if not (
            isinstance(admission, _Admission)
            and arrival < admission.until
            and self.headers == admission.headers
            and self.parser.get_method() == b"GET"
            and self.parser.should_keep_alive()
            and (lookup := _LOOKUP.fullmatch(self.url.decode("latin-1")))
            and (answer := admission.farm.store.remembered(SourceKey(lookup[1])))
        ):
            return False
        seconds = time.monotonic() - arrival
        admission.farm.ledger.count_answer("hit", admission.job, lookup[1], seconds)
        usual = b"".join([b"%s: %s\r\n" % header for header in self.server_state.default_headers])
        self.transport.writelines([_HEAD % (usual, len(answer), new_request_id().encode()), answer])
        self.on_response_complete()
        return True


def count_answer(farm: Farm, scope: Scope, key: str, outcome: Outcome) -> None:
    farm.ledger.count_answer(outcome, job_of(scope), key, time.monotonic() - scope[ARRIVAL])


def job_of(scope: Scope) -> str:
    sent = headers_of(scope).get(JOB_HEADER.lower(), "")
    return unquote(sent)[:MAX_JOB_LENGTH].replace("\0", "?")
