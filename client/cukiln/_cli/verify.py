"""Build a sample of the stored entries again on workers, and compare. Nothing is replaced."""

import argparse
import functools
from collections import Counter
from typing import TYPE_CHECKING

from cukiln._cli.arguments import add_server_url, api_of
from cukiln._cli.prewarm import show_progress, why_not
from cukiln._cli.tables import section
from cukiln_core.errors import CacheError, ConfigurationError
from cukiln_core.keys import Key
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure

if TYPE_CHECKING:
    from cukiln._api import Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    parser.add_argument("--sample", type=int, default=20, metavar="N", help="(default: 20)")


def execute(arguments: argparse.Namespace) -> int:
    from cukiln._ahead import Ahead

    api = api_of(arguments)
    if not (sample := api.call(f"/v1/sample?limit={arguments.sample}")):
        raise ConfigurationError("no recorded request has a stored entry")
    counts = Counter({"identical": 0, "different": 0})
    with Ahead() as ahead:
        results = [ahead.submit(functools.partial(_verify, api, each["key"])) for each in sample]
        for done, (each, result) in enumerate(zip(sample, results, strict=True), 1):
            what, why = result()
            counts[what] += 1
            remark = why and f"{what} {each['kernel']!r} {each['key']}: {why}"
            show_progress(done, len(sample), remark)
    print(section("Verified", counts.items()))
    return 1 if counts["different"] or counts["failed"] or not counts["identical"] else 0


def _verify(api: "Api", key: Key) -> tuple[str, str]:
    try:
        differences = api.verify(key)
    except (CacheError, Failure) as setback:
        is_refused = isinstance(setback, CacheError) and setback.reason is Reason.REFUSED
        return "skipped" if is_refused else "failed", why_not(setback)
    return "different" if differences else "identical", ", ".join(differences)
