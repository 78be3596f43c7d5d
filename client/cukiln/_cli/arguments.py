"""What the commands share: the server's address, and the check for an extra."""

import argparse
import contextlib
import gc
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cukiln._settings import read_settings
from cukiln_core.errors import ConfigurationError

if TYPE_CHECKING:
    from cukiln._transport.api import Api


def add_server_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="the server (default: $CUKILN_URL, or this machine's)")


def api_at(url: str | None, job_label: str = "") -> "Api":
    """Gives the API of the server at `url`, or at CUKILN_URL.

    The server refuses an untrusted token without one of its labels.
    """
    from cukiln._transport.api import Api
    from cukiln._transport.http import Http

    if not (settings := read_settings(url)).url:
        raise ConfigurationError("this command needs a server, and CUKILN_URL is off")
    return Api(Http(settings.url, settings.token, job_label))


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Surrounds the import of an extra's libraries, and names the extra if one is missing."""
    gc.disable()  # the collector would spend a fifth of the time on objects that all stay
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"this command needs cuKiln's `{extra}` extra ({error.name} is missing): "
            f'in a checkout, run pip install ".[{extra}]"'
        ) from error
    finally:
        gc.freeze()
        gc.enable()


def duration(age: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,9})([smhd])", age)):
        raise argparse.ArgumentTypeError("an age looks like 90s, 15m, 12h or 30d")
    return int(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[found[2]]
