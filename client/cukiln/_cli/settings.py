"""Turns the declared settings into flags, each of which defaults to its CUKILN_* variable."""

import argparse
import functools
import os
from typing import Any

from cukiln_core.jobs import Lease
from cukiln_core.setting_formats import SWITCH
from cukiln_core.settings import SETTINGS, ServiceSettings

_LEASE_VARIABLE = "_CUKILN_LEASE_SECONDS"  # private: tests shorten the lease
_SECRETS = ("redis_cache_url", "redis_queue_url", "database_url", "token")


def variable_of(name: str) -> str:
    return f"CUKILN_{name.upper()}"


def add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    for name, setting in SETTINGS.items():
        if command in setting.commands:
            default, variable = ServiceSettings._field_defaults[name], variable_of(name)
            shown = setting.default_in_words or default
            optional: Any = {"nargs": "?", "const": "on"} if setting.format is SWITCH else {}
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                type=functools.partial(_parse, name),
                # argparse parses a default that is text, and only when the flag is absent.
                default=os.environ.get(variable, "").strip() or (default and str(default)),
                metavar=setting.format.metavar,
                help=f"{setting.meaning} (${variable}; default: {shown})",
                **optional,
            )


def service_settings(arguments: argparse.Namespace) -> ServiceSettings:
    """Gives the parsed settings, and removes from the environment what no child should inherit."""
    for name in _SECRETS:
        os.environ.pop(variable_of(name), None)
    given = {name: value for name, value in vars(arguments).items() if name in SETTINGS}
    if seconds := os.environ.get(_LEASE_VARIABLE):
        given["lease"] = Lease(float(seconds))
    return ServiceSettings(**given)


def _parse(name: str, text: str) -> object:
    try:
        return SETTINGS[name].format.parse(text.strip())
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error} (the flag, or {variable_of(name)})") from None
