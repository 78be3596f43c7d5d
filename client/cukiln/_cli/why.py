"""Say why kernels missed the cache."""

import argparse
import json
import re
from collections.abc import Iterator
from datetime import datetime
from urllib.parse import urlencode

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.tables import OUTCOME_LABELS, churn_lines, printable
from cukiln._settings import read_settings
from cukiln_core.requests import KEY_START_PATTERN
from cukiln_core.values import Json

_SHOWN_DIGITS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        nargs="?",
        metavar="KEY|KERNEL",
        help="a key, its first 8 digits or more, or a name (default: all kernels)",
    )
    parser.add_argument("--job", help="only what ran under this CUKILN_JOB")
    parser.add_argument(
        "--limit", type=int, default=50, metavar="N", help="the newest N misses (default: 50)"
    )
    parser.add_argument("--json", action="store_true", help="print the server's reply as JSON")
    add_server_url(parser)


def execute(arguments: argparse.Namespace) -> int:
    api = api_at(arguments.url, read_settings(arguments.url).job_label)
    # A kernel's name may look like the start of a key.
    for by in (
        ("key", "kernel") if re.fullmatch(KEY_START_PATTERN, arguments.what or "") else ("kernel",)
    ):
        query = {by: arguments.what, "job": arguments.job, "limit": arguments.limit}
        given = {name: value for name, value in query.items() if value is not None}
        if (said := api.call(f"/v1/misses?{urlencode(given | {'diffs': 'true'})}"))["misses"]:
            break
    if arguments.job is not None and not said["misses"]:
        api.call(f"/v1/job-stats?{urlencode({'job': arguments.job})}")  # raises for an unknown job
    lines = [line for miss in said["misses"] for line in _lines_of(miss)]
    text = "\n".join(map(printable, lines + churn_lines(said["churn"]))) or "No miss is recorded"
    print(json.dumps(said, indent=2) if arguments.json else text)
    return 0


def _lines_of(miss: Json) -> Iterator[str]:
    when = f"{datetime.fromtimestamp(miss['created_at']):%Y-%m-%d %H:%M:%S}"
    outcome = OUTCOME_LABELS.get(miss["outcome"], miss["outcome"])
    about = f"{when}  {miss['key'][:_SHOWN_DIGITS]:<{_SHOWN_DIGITS}}  {outcome:<8}"
    times = f" ({miss['count']} times)" if miss["count"] > 1 else ""
    yield f"{about}  {miss['kernel'] or '(no name)'}: {miss['reason']}{times}"
    yield from (f"    {line.expandtabs(4)}" for line in miss["diff"] or ())
