"""Reads a request's headers, from a dictionary that is made once for all the guards."""

from starlette.types import Scope

BINARY = "application/octet-stream"

_PARSED = "cukiln.headers"


def headers_of(scope: Scope) -> dict[str, str]:
    """By lower-case name. Of two with one name the first counts, as it does in Starlette."""
    headers: dict[str, str] | None = scope.get(_PARSED)
    if headers is None:
        pairs = reversed(scope["headers"])
        headers = scope[_PARSED] = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in pairs
        }
    return headers
