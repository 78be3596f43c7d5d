"""Compile recorded kernels ahead of time, for another GPU, mode or compiler."""

import argparse
import itertools

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.batches import (
    Verdict,
    add_selection,
    add_targets,
    selected,
    verdict_of,
    work_through,
)
from cukiln._cli.tables import kernel_name, section
from cukiln_core.mode import MODES
from cukiln_core.values import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    add_selection(parser)
    add_targets(parser, "compile for this GPU, such as sm_100; may be repeated")
    parser.add_argument(
        "--mode",
        action="append",
        choices=MODES,
        help="compile in this mode instead of the recorded one; may be repeated",
    )
    parser.add_argument(
        "--new-toolchain", action="store_true", help="use the workers' newest compilers"
    )


def execute(arguments: argparse.Namespace) -> int:
    api = api_at(arguments.url)
    choices = selected(api, arguments), arguments.target or [None], arguments.mode or [None]

    def replay(item: tuple[Json, ...]) -> Verdict:
        recorded, target, mode = item
        changes = {"target": target, "mode": mode, "new_toolchain": arguments.new_toolchain}
        return verdict_of(api.replay(recorded["key"], changes))

    counts = work_through(
        [*itertools.product(*choices)], replay, lambda item: repr(kernel_name(item[0]))
    )
    print(section("Prewarmed", counts.items()))
    return 1 if counts["failed"] or counts["skipped"] == counts.total() else 0
