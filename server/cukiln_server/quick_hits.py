"""Answers hits from memory ahead of ASGI, which alone would halve nginx's rate."""

import logging
import time
from typing import Any, NamedTuple

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cukiln_core.keys import SourceKey
from cukiln_server.counting import job_of
from cukiln_server.farm import Farm
from cukiln_server.guards import Guards
from cukiln_server.headers import BINARY
from cukiln_server.hits import ENTRIES_PATH
from cukiln_server.request_ids import ID_HEADER, callers_id, new_request_id

logger = logging.getLogger("cukiln.server")

_HEAD = (
    f"HTTP/1.1 200 OK\r\n%scontent-type: {BINARY}\r\ncontent-length: %d\r\n{ID_HEADER}: %s\r\n\r\n"
).encode()


class _Admission(NamedTuple):
    """The guards let a lookup with these headers pass, for as long as the tokens stay the same."""

    headers: list[tuple[bytes, bytes]]
    tokens_edition: int
    job: str
    request_id: str | None


class QuickHits(HttpToolsProtocol):
    """Leaves to ASGI all else: a refusal, a request to log, and the first of each connection."""

    def __init__(self, farm: Farm, guards: Guards, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._farm = farm
        self._guards = guards
        self._admission: _Admission | None = None

    def on_headers_complete(self) -> None:
        arrival, path = time.monotonic(), self.url.decode("latin-1")
        key = SourceKey(path.removeprefix(ENTRIES_PATH))  # what is malformed is not remembered
        if not (
            self._may_answer()
            and path.startswith(ENTRIES_PATH)
            and (answer := self._farm.store.remembered(key))
            and (admission := self._admit(path))
        ):
            super().on_headers_complete()
            return
        self._farm.ledger.count_answer("hit", admission.job, key, time.monotonic() - arrival)
        usual = b"".join([b"%s: %s\r\n" % header for header in self.server_state.default_headers])
        request_id = admission.request_id or new_request_id()
        self.transport.writelines([_HEAD % (usual, len(answer), request_id.encode()), answer])
        self.on_response_complete()

    def _may_answer(self) -> bool:
        # uvicorn drops the rest of this request only if the last one's cycle is complete.
        last = self.cycle
        return (
            bool(last and last.response_complete and last.keep_alive)
            and not self.flow.write_paused
            and self.parser.get_method() == b"GET"
            and self.parser.should_keep_alive()
            and not logger.isEnabledFor(logging.INFO)
        )

    def _admit(self, path: str) -> _Admission | None:
        known, edition = self._admission, self._guards.keyring.edition
        if known and known.tokens_edition == edition and known.headers == self.headers:
            return known
        if self._guards.refusal(scope := {"path": path, "headers": self.headers}):
            return None
        self._admission = _Admission(self.headers, edition, job_of(scope), callers_id(scope))
        return self._admission
