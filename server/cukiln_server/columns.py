"""How values are put into SQL columns, and read back."""

import json
import zlib
from typing import Any

from cukiln_core.requests import REQUEST_CLASSES, Request
from cukiln_core.values import canonical_json


def body_of(request: Request) -> bytes:
    return zlib.compress(canonical_json(request.to_json()))


def request_of(row: Any) -> Request:
    """From a row that has `route` and `body`."""
    return REQUEST_CLASSES[row.route].from_json(json.loads(zlib.decompress(row.body)))


def storable(text: str) -> str:
    """One surrogate or NUL would make Postgres refuse the whole batch."""
    return text.replace("\0", "?").encode(errors="replace").decode()
