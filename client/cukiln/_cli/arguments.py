"""What the commands share: the server's address, extras and logging."""

import argparse
import contextlib
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cukiln._cli.log_formats import FORMATS
from cukiln._settings import read_settings
from cukiln_core.errors import ConfigurationError

if TYPE_CHECKING:
    from cukiln._transport.api import Api


def add_server_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="the server (default: $CUKILN_URL, or this machine's)")


def api_at(url: str | None) -> "Api":
    from cukiln._transport.api import Api
    from cukiln._transport.http import Http

    settings = read_settings(url)
    return Api(Http(str(settings.url), settings.token, is_launch=False))


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"this command needs cuKiln's `{extra}` extra ({error.name} is missing): "
            f'in a checkout, run pip install ".[{extra}]"'
        ) from error


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[_choice("CUKILN_LOG_FORMAT", *FORMATS)])
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # Only ours: Docket would log each job's arguments.
    logging.getLogger("cukiln").setLevel(
        _choice("CUKILN_LOG_LEVEL", "warning", "info", "debug").upper()
    )


def _choice(variable: str, default: str, *others: str) -> str:
    chosen = os.environ.get(variable, "").lower() or default
    if chosen not in (default, *others):
        raise ConfigurationError(f"{variable} must be {' or '.join((default, *others))}")
    return chosen
