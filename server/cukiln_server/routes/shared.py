"""What the routes have in common."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

import fastapi
from fastapi import Path, Response
from fastapi.responses import StreamingResponse

from cukiln_server import schemas
from cukiln_server.farm import Farm
from cukiln_server.headers import BINARY

GIVES_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {BINARY: {}}}},
}
KeyInPath = Annotated[str, Path(pattern=schemas.DIGEST_PATTERN)]


def farm_of(http: fastapi.Request) -> Farm:
    farm: Farm = http.app.state.farm
    return farm


def streamed(lines: AsyncIterator[bytes]) -> Response:
    # The header keeps nginx from holding heartbeats back.
    return StreamingResponse(lines, media_type=BINARY, headers={"X-Accel-Buffering": "no"})
