"""The service's settings: each is a flag and a CUKILN_* variable, checked in the same way."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cukiln._settings import is_on
from cukiln_core.errors import ConfigurationError

CORES = len(os.sched_getaffinity(0))
_MAY_HOLD_PASSWORDS = ("--redis-cache-url", "--redis-queue-url", "--database-url")


def variable_of(flag: str) -> str:
    return "CUKILN_" + flag.removeprefix("--").replace("-", "_").upper()


def add_setting(
    parser: argparse.ArgumentParser,
    flag: str,
    parse: Callable[[str], object],
    default: object,
    metavar: str,
    meaning: str,
    **more: Any,
) -> None:
    """`parse` raises ValueError, whose text is shown."""
    variable = variable_of(flag)

    def checked(text: str) -> object:
        try:
            return parse(text.strip())
        except (ValueError, ConfigurationError) as error:
            raise argparse.ArgumentTypeError(f"{error} (the flag, or {variable})") from None

    shown = "" if default is None else f"; default: {default}".replace("%", "%%")
    # argparse parses a default that is text, and only when the flag is absent.
    given = os.environ.get(variable, "").strip() or (None if default is None else str(default))
    help_text = f"{meaning} (${variable}{shown})"
    parser.add_argument(flag, type=checked, default=given, metavar=metavar, help=help_text, **more)


def add_number(
    parser: argparse.ArgumentParser, flag: str, least: int, most: int, default: int, meaning: str
) -> None:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    add_setting(parser, flag, parse, default, "N", meaning)


def add_switch(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    def parse(text: str) -> bool:
        return is_on({"it": text}, "it")

    add_setting(parser, flag, parse, "off", "on|off", meaning, nargs="?", const="on")


def add_worker_settings(parser: argparse.ArgumentParser) -> None:
    redis_url = _url("redis", "rediss", "unix")
    add_setting(parser, "--redis-cache-url", redis_url, None, "URL", "the Redis for entries")
    add_setting(parser, "--redis-queue-url", redis_url, None, "URL", "the Redis for jobs")
    add_number(parser, "--job-seconds", 1, 600, 300, "the time limit for a stage of a job")
    add_number(parser, "--job-memory-mb", 64, 1 << 24, 8192, "address space for a job's process")
    add_number(parser, "--drain-seconds", 0, 3600, 30, "how long SIGTERM waits for work in hand")
    add_switch(parser, "--allow-unconfined", "run source and NVRTC jobs even unconfined")


def add_record_settings(parser: argparse.ArgumentParser) -> None:
    home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "cukiln")
    add_setting(parser, "--data-dir", path, home, "FOLDER", "for SQLite and the embedded Redis")
    postgres_url = _url("postgresql", "postgres")
    add_setting(parser, "--database-url", postgres_url, None, "URL", "Postgres, not SQLite")


def path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def hide_secrets_from_children() -> None:
    for variable in (*map(variable_of, _MAY_HOLD_PASSWORDS), "CUKILN_TOKEN"):
        os.environ.pop(variable, None)


def _url(*schemes: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        # A stray @, / or # would put a piece of the password in the host's name, and so in logs.
        try:
            parts = urlsplit(text)
            is_usable = (
                text.startswith(tuple(f"{scheme}://" for scheme in schemes))
                and text.count("@") == parts.netloc.count("@") <= 1
                and parts.port != 0
            )
        except ValueError:
            is_usable = False
        if not is_usable:
            starts = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"give a {starts} URL, with any @, /, ? or # in it percent-encoded")
        return text

    return parse
