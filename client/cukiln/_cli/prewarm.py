"""Compile recorded requests again on idle workers: for other targets, modes or a new toolchain."""

import argparse
import itertools
import re

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.batches import Verdict, add_selection, selected, verdict_of, work_through
from cukiln._cli.tables import section
from cukiln_core.errors import ConfigurationError
from cukiln_core.mode import MODES
from cukiln_core.requests import TARGET_PATTERN
from cukiln_core.values import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    add_selection(parser)
    parser.add_argument("--target", action="append", help="such as sm_100; may be repeated")
    parser.add_argument(
        "--mode",
        action="append",
        choices=MODES,
        help="in place of the recorded mode; may be repeated",
    )
    parser.add_argument(
        "--new-toolchain", action="store_true", help="use the farm's newest compilers"
    )


def execute(arguments: argparse.Namespace) -> int:
    for target in arguments.target or ():
        if not re.fullmatch(TARGET_PATTERN, target):
            raise ConfigurationError(f"a target looks like sm_90, not {target!r}")
    api = api_at(arguments.url)
    choices = selected(api, arguments), arguments.target or [None], arguments.mode or [None]

    def replay(item: tuple[Json, ...]) -> Verdict:
        recorded, target, mode = item
        changes = {"target": target, "mode": mode, "new_toolchain": arguments.new_toolchain}
        return verdict_of(api.replay(recorded["key"], changes))

    counts = work_through(
        [*itertools.product(*choices)], replay, lambda item: repr(item[0]["kernel"])
    )
    print(section("Prewarmed", counts.items()))
    return 1 if counts["failed"] or counts["skipped"] == counts.total() else 0
