"""Create, list and revoke tokens. Run it where the server's database can be reached."""

import argparse
import re
from datetime import UTC, datetime

from cukiln._cli.arguments import needing_extra
from cukiln._cli.settings import add_settings
from cukiln._cli.tables import section
from cukiln_core.protocol import ROLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add_action(name: str, does: str) -> argparse.ArgumentParser:
        add_settings(action := actions.add_parser(name, help=does, description=does), "token")
        return action

    create = add_action("create", "Print a new token, which is never shown again.")
    create.add_argument("name", type=_name, help="who or what will use it")
    roles = "read: hits only; compile: jobs too; admin: everything (default: compile)"
    create.add_argument("--role", choices=ROLES, default="compile", help=roles)
    add_action("list", "Show each token's name and role.")
    revoke = add_action("revoke", "Have every server refuse a token within seconds.")
    revoke.add_argument("name", type=_name, help="as `cukiln token list` shows it")


def execute(arguments: argparse.Namespace) -> int:
    with needing_extra("server"):
        from cukiln_server.db.engine import open_engine, sqlite_file
        from cukiln_server.db.tokens import Tokens
    engine = open_engine(arguments.database_url or sqlite_file(arguments.data_dir))
    tokens = Tokens(engine)
    try:
        if arguments.action == "create":
            print(tokens.create(arguments.name, arguments.role))
        elif arguments.action == "revoke":
            tokens.revoke(arguments.name)
        else:
            rows = [
                (name, f"{role:<7}  {datetime.fromtimestamp(created, UTC):%Y-%m-%d %H:%M} UTC")
                for name, _, role, created in tokens.all()
            ]
            print(section("Tokens" if rows else "No tokens", rows))
    finally:
        engine.dispose()
    return 0


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.@-]{1,64}", text):
        raise argparse.ArgumentTypeError("a name is 1 to 64 letters, digits and . _ @ -")
    return text
