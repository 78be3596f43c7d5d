"""Answers a connection's later hits ahead of ASGI, which alone would halve nginx's rate."""

import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cukiln_core.keys import SourceKey
from cukiln_server.headers import BINARY
from cukiln_server.hits import ADMISSION, LOOKUP, Admission
from cukiln_server.request_ids import ID_HEADER, new_request_id

_HEAD = (
    f"HTTP/1.1 200 OK\r\n%scontent-type: {BINARY}\r\ncontent-length: %d\r\n{ID_HEADER}: %s\r\n\r\n"
).encode()


class RepeatHits(HttpToolsProtocol):
    """Answers from memory a request that differs only in its key from the connection's last."""

    def on_headers_complete(self) -> None:
        if not self._answer_at_once():
            super().on_headers_complete()

    def _answer_at_once(self) -> bool:
        last, arrival = self.cycle, time.monotonic()
        if not (last and last.response_complete and last.keep_alive) or self.flow.write_paused:
            return False
        admission = last.scope.get(ADMISSION)
        if not (
            isinstance(admission, Admission)
            and arrival < admission.until
            and self.headers == admission.headers
            and self.parser.get_method() == b"GET"
            and self.parser.should_keep_alive()
            and (lookup := LOOKUP.fullmatch(self.url.decode("latin-1")))
            and (answer := admission.farm.store.remembered(SourceKey(lookup[1])))
        ):
            return False
        seconds = time.monotonic() - arrival
        admission.farm.ledger.count_answer("hit", admission.job, lookup[1], seconds)
        usual = b"".join([b"%s: %s\r\n" % header for header in self.server_state.default_headers])
        self.transport.writelines([_HEAD % (usual, len(answer), new_request_id().encode()), answer])
        self.on_response_complete()
        return True
