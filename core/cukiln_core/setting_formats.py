"""How the text of a flag or a variable becomes a value."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from cukiln_core.errors import ConfigurationError

_Choice = TypeVar("_Choice", bound=str)
_STORE_SCHEMES = ("s3", "gs", "az", "abfs", "abfss")


class Format(NamedTuple):
    metavar: str
    parse: Callable[[str], object]  # raises ValueError, whose text is shown


class PathMap(NamedTuple):
    enabled: bool
    pairs: tuple[tuple[str, str], ...] = ()


def choice(variables: Mapping[str, str], name: str, allowed: Sequence[_Choice]) -> _Choice | None:
    """Gives a variable's value, which must be one of those allowed.

    Empty means unset; case and surrounding spaces do not matter.
    """
    given = variables.get(name, "").strip().lower()
    if given and given not in allowed:
        raise ConfigurationError(f"{name} must be one of {', '.join(allowed)}, not {given!r}")
    return next((option for option in allowed if option == given), None)


def is_on(variables: Mapping[str, str], name: str) -> bool:
    on = ("1", "true", "yes", "on")
    return choice(variables, name, (*on, "0", "false", "no", "off")) in on


def parse_path_map(text: str) -> PathMap:
    if text.lower() == "off":
        return PathMap(enabled=False)
    pairs = []
    for pair in filter(None, text.split(os.pathsep)):
        source, separator, replacement = pair.partition("=")
        if not (separator and os.path.isabs(source)):
            raise ConfigurationError(
                f"CUKILN_PATH_MAP takes 'off', or FROM=TO pairs separated by {os.pathsep!r} "
                f"in which FROM is an absolute folder, not {pair!r}"
            )
        pairs.append((source, replacement))
    return PathMap(True, tuple(pairs))


def number(least: int, most: int) -> Format:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return Format("N", parse)


def amount(most: float) -> Format:
    def parse(text: str) -> float:
        if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= most):
            raise ValueError(f"{text!r} is not a number above 0 and up to {most}")
        return float(text)

    return Format("N", parse)


def url(*schemes: str) -> Format:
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

    return Format("URL", parse)


def path(metavar: str) -> Format:
    from pathlib import Path  # too slow to import for a hit

    return Format(metavar, lambda text: Path(os.path.expanduser(text)).absolute())


def _parse_store(text: str) -> str:
    scheme, is_url, rest = text.partition("://")
    if text.lower() == "off":
        return "off"
    is_mistyped = text.partition(":")[0].lower() in _STORE_SCHEMES and ":" in text  # s3:/bucket
    if not (is_url or is_mistyped) or scheme == "file":
        return os.path.abspath(os.path.expanduser(rest or text))
    if scheme not in _STORE_SCHEMES or ":" in rest.partition("/")[0]:
        raise ValueError("give a folder, off, or an s3://, gs:// or az:// URL with no password")
    return text


STORE = Format("URL", _parse_store)
SWITCH = Format("on|off", lambda text: is_on({"it": text}, "it"))
