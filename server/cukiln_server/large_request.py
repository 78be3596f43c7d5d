"""A request that is too large to parse, hash or encode on the event loop. A child has done that."""

import json
from typing import Any, Self

from cukiln_core.requests import Key, Request, key_of
from cukiln_core.values import Json, canonical_json


class LargeRequest:
    """Answers for a request from an outline, whose long fields have been cut short."""

    def __init__(self, outline: Request, kernel: str, key: Key, sent: bytes, body: bytes) -> None:
        self._outline = outline
        self.assembly, self.route, self.kernel = outline.assembly, outline.route, kernel
        self.key = key
        self.sent = sent  # its canonical JSON
        self.body = body  # the same, compressed for SQL

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outline, name)

    def to_json(self) -> Json:
        return json.loads(self.sent)

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        raise TypeError("a large request is made by `read_request`")


def key_for(request: Request) -> Key:
    return request.key if isinstance(request, LargeRequest) else key_of(request)


def encoded(request: Request) -> bytes:
    return request.sent if isinstance(request, LargeRequest) else canonical_json(request.to_json())
