"""Compile a sample of the cache again, compare the results, and repair damaged copies."""

import argparse

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.batches import Verdict, work_through
from cukiln._cli.tables import section
from cukiln_core.errors import ConfigurationError
from cukiln_core.replies import REPAIRED
from cukiln_core.values import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    parser.add_argument(
        "--sample",
        type=int,
        default=20,
        metavar="N",
        help="how many entries to check (default: 20)",
    )


def execute(arguments: argparse.Namespace) -> int:
    api = api_at(arguments.url)
    if not (sample := api.call(f"/v1/sample?limit={arguments.sample}")):
        raise ConfigurationError("no recorded request has a stored entry that a worker could build")

    def verify(recorded: Json) -> Verdict:
        if not (findings := api.verify(recorded["key"])):
            return "identical", ""
        if all(each.startswith(REPAIRED) for each in findings):
            return "repaired", ", ".join(each.removeprefix(REPAIRED) for each in findings)
        return "different", ", ".join(findings)

    counts = work_through(sample, verify, "{kernel!r} {key}".format_map, ("identical", "different"))
    print(section("Verified", counts.items()))
    has_findings = any(counts[verdict] for verdict in ("different", "repaired", "failed"))
    return 1 if has_findings or not counts["identical"] else 0
