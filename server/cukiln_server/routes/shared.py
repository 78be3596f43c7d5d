"""What the routes have in common."""

from typing import Annotated, Any

import fastapi
from fastapi import Path, Response

from cukiln_server import schemas
from cukiln_server.farm import Farm
from cukiln_server.hits import BINARY

GIVES_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {BINARY: {}}}},
}
KeyInPath = Annotated[str, Path(pattern=schemas.DIGEST_PATTERN)]


def farm_of(http: fastapi.Request) -> Farm:
    farm: Farm = http.app.state.farm
    return farm
