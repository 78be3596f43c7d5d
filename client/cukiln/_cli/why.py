"""Say why a key, a kernel or a job missed the cache."""

import argparse
import json
import re
from datetime import datetime
from urllib.parse import urlencode

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.tables import churn_lines, printable
from cukiln_core.requests import KEY_PATTERN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        nargs="?",
        metavar="KEY|KERNEL",
        help="a whole key, or a name (default: all kernels)",
    )
    parser.add_argument("--job", help="only what ran under this CUKILN_JOB")
    parser.add_argument(
        "--limit", type=int, default=50, metavar="N", help="the newest N misses (default: 50)"
    )
    parser.add_argument("--json", action="store_true", help="print /v1/misses as it is")
    add_server_url(parser)


def execute(arguments: argparse.Namespace) -> int:
    by = "key" if re.fullmatch(KEY_PATTERN, arguments.what or "") else "kernel"
    query = {by: arguments.what, "job": arguments.job, "limit": arguments.limit}
    given = {name: value for name, value in query.items() if value is not None}
    said = api_at(arguments.url).call(f"/v1/misses?{urlencode(given | {'diffs': 'true'})}")
    lines = []
    for miss in said["misses"]:
        lines.append(
            f"{datetime.fromtimestamp(miss['created_at']):%Y-%m-%d %H:%M:%S}  {miss['key'][:12]}  "
            f"{miss['kernel'] or '(no name)'}: {miss['reason']}"
        )
        lines += (f"    {line.expandtabs(4)}" for line in miss["diff"] or ())
    text = "\n".join(map(printable, lines + churn_lines(said["churn"]))) or "No miss is recorded"
    print(json.dumps(said, indent=2) if arguments.json else text)
    return 0
