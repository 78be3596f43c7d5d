"""Recognizes what a web page could make a browser send to this server."""

import functools
import ipaddress
from urllib.parse import urlsplit


def csrf_problem(headers: dict[str, str], is_page: bool, loopback_only: bool) -> str | None:
    """Says why the request must be refused, if it must."""
    host, origin = headers.get("host", ""), headers.get("origin")
    # A page's own name can be made to resolve to 127.0.0.1, but it stays in this header.
    if loopback_only and not _names_loopback(host):
        return "the Host header must name this machine's loopback address"
    # The dashboard's files hold no data. Its scripts are asked for with an Origin, and a proxy
    # may have changed the Host.
    if is_page:
        return None
    is_foreign = origin is not None and origin.partition("://")[2] != host
    if is_foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return "requests from other sites' pages are refused"
    return None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@functools.lru_cache(maxsize=16)
def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
