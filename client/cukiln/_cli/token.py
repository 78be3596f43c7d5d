"""Create, list and revoke tokens. Run it where the server's database can be reached."""

import argparse
import os
import re
import time
from datetime import UTC, datetime
from typing import Any

from cukiln._cli.arguments import duration, needing_extra
from cukiln._cli.settings import add_settings
from cukiln._cli.tables import section
from cukiln_core.errors import ConfigurationError
from cukiln_core.limits import MAX_JOB_LENGTH
from cukiln_core.private_files import OTHERS
from cukiln_core.protocol import ROLES

_MAX_JOBS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add_action(name: str, does: str) -> argparse.ArgumentParser:
        add_settings(action := actions.add_parser(name, help=does, description=does), "token")
        return action

    create = add_action("create", "Print a new token, which is never shown again.")
    create.add_argument("name", type=_name, help="who or what will use it")
    roles = (
        "read gets hits; compile also has the server compile; admin may also read source, "
        "prewarm, export, verify and purge (default: compile)"
    )
    create.add_argument("--role", choices=ROLES, default="compile", help=roles)
    create.add_argument(
        "--expires", type=duration, metavar="AGE", help="how long it lasts, such as 12h or 30d"
    )
    create.add_argument(
        "--upload",
        action="store_true",
        help="let it store code that it has compiled itself, which other clients will then run",
    )
    create.add_argument(
        "--job-prefix",
        type=_prefix,
        metavar="TEXT",
        help="make it untrusted, and let it use only job labels that begin so (default: NAME/)",
    )
    create.add_argument(
        "--max-jobs",
        type=_count,
        metavar="N",
        help=f"make it untrusted, with at most N compiles on each server (default: {_MAX_JOBS})",
    )
    add_action("list", "Show each token's name, role and limits.")
    revoke = add_action("revoke", "Have every server refuse a token within seconds.")
    revoke.add_argument("name", type=_name, help="as `cukiln token list` shows it")


def execute(arguments: argparse.Namespace) -> int:
    with needing_extra("server"):
        from cukiln_server.db.engine import open_engine, sqlite_file
        from cukiln_server.db.tokens import Tokens
    limits = _limits(arguments) if arguments.action == "create" else {}
    os.umask(OTHERS)  # this may be what creates the database
    engine = open_engine(arguments.database_url or sqlite_file(arguments.data_dir))
    tokens = Tokens(engine)
    try:
        if arguments.action == "create":
            print(tokens.create(arguments.name, arguments.role, **limits))
        elif arguments.action == "revoke":
            tokens.revoke(arguments.name)
        else:
            rows = [(token.name, _describe(token)) for token in tokens.all()]
            print(section("Tokens" if rows else "No tokens", rows))
    finally:
        engine.dispose()
    return 0


def _limits(arguments: argparse.Namespace) -> dict[str, Any]:
    limits = {} if arguments.expires is None else {"expires_at": time.time() + arguments.expires}
    if arguments.job_prefix or arguments.max_jobs:
        if arguments.role == "admin":
            raise ConfigurationError("an admin token cannot have --job-prefix or --max-jobs")
        limits["job_prefix"] = arguments.job_prefix or f"{arguments.name}/"
        limits["max_jobs"] = arguments.max_jobs or _MAX_JOBS
    return limits | {"may_upload": arguments.upload}


def _describe(token: Any) -> str:
    def moment(seconds: float) -> str:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"

    parts = [f"{token.role:<7}", moment(token.created_at)]
    if token.expires_at:
        word = "expires" if token.expires_at > time.time() else "expired"
        parts.append(f"{word} {moment(token.expires_at)}")
    if token.is_uploader:
        parts.append("may upload")
    if token.job_prefix:
        parts.append(f"untrusted: labels {token.job_prefix}*, {token.max_jobs} jobs")
    return "  ".join(parts)


def _prefix(text: str) -> str:
    if not (text == text.strip() and text.isprintable() and 0 < len(text) <= MAX_JOB_LENGTH):
        raise argparse.ArgumentTypeError(f"a prefix is 1 to {MAX_JOB_LENGTH} printable characters")
    return text


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 10_000):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 10000")
    return int(text)


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.@-]{1,64}", text):
        raise argparse.ArgumentTypeError("a name is 1 to 64 letters, digits and . _ @ -")
    return text
