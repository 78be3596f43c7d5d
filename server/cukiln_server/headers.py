"""Reads a request's headers, from a dictionary that is made once for all the guards."""

from urllib.parse import unquote

from starlette.types import Scope

from cukiln_core.limits import MAX_JOB_LENGTH
from cukiln_core.protocol import JOB_HEADER

BINARY = "application/octet-stream"

_PARSED = "cukiln.headers"


def headers_of(scope: Scope) -> dict[str, str]:
    """Gives the headers by their names in lower case.

    Of two with one name the first counts, as it does in Starlette.
    """
    headers: dict[str, str] | None = scope.get(_PARSED)
    if headers is None:
        pairs = reversed(scope["headers"])
        headers = scope[_PARSED] = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in pairs
        }
    return headers


def job_label_of(scope: Scope) -> str:
    """Gives a request's job label. An untrusted token's prefix stands in for a missing one."""
    sent = unquote(headers_of(scope).get(JOB_HEADER.lower(), ""))
    return sent[:MAX_JOB_LENGTH].replace("\0", "?") or scope["user"].job_prefix or ""
