"""Keeps those of pip's settings that say how to reach packages, and drops all the others.

The others, such as `user`, `constraint` and `require-hashes`, are about the machine's own
environment, and break an install into a folder. pip has no way to unset one.
"""

import configparser
import os
import sys
from pathlib import Path

from cukiln_worker.toolchains.folder import CannotAdd

_KEPT = (
    *("index-url", "pypi-url", "extra-index-url", "no-index", "find-links", "uploaded-prior-to"),
    *("proxy", "cert", "client-cert", "trusted-host", "keyring-provider"),
    *("timeout", "default-timeout", "retries", "resume-retries", "use-feature", "use-deprecated"),
)


def pip_environment() -> dict[str, str]:
    """Gives this process's environment, with only the kept settings of pip as variables.

    Raises CannotAdd.
    """
    others = {name: text for name, text in os.environ.items() if not name.startswith("PIP_")}
    variables = {_normal(k[4:]): v for k, v in os.environ.items() if k not in others}
    kept = {
        f"PIP_{name.upper().replace('-', '_')}": text
        for settings in (*_sections(), variables)
        for name, text in settings.items()
        if name in _KEPT and text
    }
    return others | kept | {"PIP_CONFIG_FILE": os.devnull}


def _sections() -> list[dict[str, str]]:
    """Gives the sections that `pip install` reads. The later one wins."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in _files():
        try:
            (parser := configparser.RawConfigParser()).read(file)
        except (configparser.Error, UnicodeError) as error:  # its text may quote a password
            raise CannotAdd(f"pip cannot read {file}: {type(error).__name__}") from None
        for section in filter(parser.has_section, sections):
            sections[section] |= {_normal(name): text for name, text in parser.items(section)}
    return [*sections.values()]


def _files() -> list[Path]:
    """Lists where pip looks, in its order. The later one wins."""
    if (named := os.environ.get("PIP_CONFIG_FILE")) == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = [*(f"{folder}/pip" for folder in shared), "/etc"]
    if not (named and os.path.exists(named)):
        folders += ["~/.pip", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip"]
    files = [Path(os.path.expanduser(folder), "pip.conf") for folder in (*folders, sys.prefix)]
    return [*files, Path(named)] if named else files


def _normal(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")
