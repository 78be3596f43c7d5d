"""What the routes have in common."""

from typing import Annotated, Any
from urllib.parse import unquote

import fastapi
from fastapi import Path, Response

from cukiln_core.limits import MAX_JOB_LENGTH
from cukiln_core.requests import JOB_HEADER
from cukiln_server import schemas
from cukiln_server.farm import Farm

BINARY = "application/octet-stream"
GIVES_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {BINARY: {}}}},
}
KeyInPath = Annotated[str, Path(pattern=schemas.DIGEST_PATTERN)]


def farm_of(http: fastapi.Request) -> Farm:
    farm: Farm = http.app.state.farm
    return farm


def job_of(http: fastapi.Request) -> str:
    return unquote(http.headers.get(JOB_HEADER, ""))[:MAX_JOB_LENGTH].replace("\0", "?")
