"""Remove entries and tuning records from the server, and within minutes from its clients."""

import argparse
import re
from urllib.parse import urlencode

from cukiln._cli.arguments import add_server_url, api_at, duration
from cukiln._cli.tables import section
from cukiln_core.errors import ConfigurationError
from cukiln_core.requests import KEY_START_PATTERN
from cukiln_core.writers import WRITER_PATTERN, token_writer

_TIMEOUT_SECONDS = 120.0
_CONDITIONS = ("key", "kernel", "job", "toolchain", "older_than", "writer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    parser.add_argument("--key", type=_key, help="a key, or the first digits of only one")
    parser.add_argument("--job", help="all that this CUKILN_JOB has used, whoever else uses it")
    parser.add_argument(
        "--kernel", metavar="NAME", help="every entry of the kernels with this name"
    )
    parser.add_argument(
        "--toolchain", metavar="HASH", help="what one compiler made; give the start of its hash"
    )
    parser.add_argument(
        "--older-than",
        type=duration,
        metavar="AGE",
        help="what was last built this long ago, such as 12h or 30d",
    )
    writers = parser.add_mutually_exclusive_group()
    writers.add_argument(
        "--token",
        dest="writer",
        type=token_writer,
        metavar="NAME",
        help="what this token uploaded, even if it has been revoked",
    )
    writers.add_argument(
        "--writer",
        type=_writer,
        help="what this writer stored: owner, 'token NAME' or 'worker NAME'",
    )
    parser.add_argument(
        "--source", action="store_true", help="also erase their source from the database"
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would go, and stop")


def execute(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _CONDITIONS}
    if all(value is None for value in given.values()):
        raise ConfigurationError(
            "give --key, --kernel, --job, --toolchain, --older-than, --token or --writer"
        )
    body = given | {"dry_run": arguments.dry_run, "source": arguments.source}
    api = api_at(arguments.url)
    if arguments.job is not None:
        api.call(f"/v1/job-stats?{urlencode({'job': arguments.job})}")  # raises for an unknown job
    said = api.call("/v1/purges", body, _TIMEOUT_SECONDS)
    title = "Would purge" if arguments.dry_run else "Purged"
    rows = [("keys", said["keys"]), ("of them stored", said["stored"])]
    if said["tuning"]:
        rows.append(("tuning records", said["tuning"]))
    rows.append(("their source", "erased" if arguments.source else "kept; --source erases it"))
    print(section(title, rows))
    if said["kernels"]:
        print(section("Kernels", [(repr(name), n) for name, n in said["kernels"].items()]))
    return 0


def _key(text: str) -> str:
    if not re.fullmatch(KEY_START_PATTERN, text):
        raise argparse.ArgumentTypeError("give from 8 to 64 of a key's hex digits")
    return text


def _writer(text: str) -> str:
    if not re.fullmatch(WRITER_PATTERN, text):
        raise argparse.ArgumentTypeError("a writer is owner, 'token NAME' or 'worker NAME'")
    return text
