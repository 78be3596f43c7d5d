"""What the commands that work through many recorded requests share."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlencode

from cukiln._cli.tables import printable
from cukiln_core.errors import CacheError, ConfigurationError, Reason
from cukiln_core.limits import MAX_LISTED
from cukiln_core.replies import Failure, Outcome
from cukiln_core.requests import TARGET_PATTERN
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._transport.api import Api

_BAR_WIDTH = 30

_Item = TypeVar("_Item")
# What became of an item, and anything more to say of it.
Verdict = tuple[str, str]


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="only what ran under this CUKILN_JOB")
    parser.add_argument(
        "--top", type=int, metavar="N", help="the N most used (default: 100, or all of a job)"
    )


def add_targets(parser: argparse.ArgumentParser, meaning: str) -> None:
    def target(text: str) -> str:
        if not re.fullmatch(TARGET_PATTERN, text):
            raise argparse.ArgumentTypeError(f"a target looks like sm_90, not {text!r}")
        return text

    parser.add_argument("--target", action="append", type=target, default=[], help=meaning)


def selected(api: "Api", arguments: argparse.Namespace) -> list[Json]:
    usual = 100 if arguments.job is None else MAX_LISTED
    query = {"limit": usual if arguments.top is None else arguments.top}
    query |= {} if arguments.job is None else {"job": arguments.job}
    if not (recorded := api.call(f"/v1/requests?{urlencode(query)}")):
        whose = "" if arguments.job is None else f" for the job {arguments.job!r}"
        raise ConfigurationError(f"no request is recorded{whose}")
    return list(recorded)


def work_through(
    items: Sequence[_Item],
    work: Callable[[_Item], Verdict],
    name_of: Callable[[_Item], str],
    usual: Sequence[str] = ("compiled", "already cached"),
) -> Counter[str]:
    """Counts the verdicts. An error is "failed", or "skipped" if the server refused the item."""
    from cukiln._tasks import map_ahead

    def judged(item: _Item) -> Verdict:
        try:
            return work(item)
        except Failure as failure:
            return "failed", failure.first_line or failure.kind
        except CacheError as fault:
            return "skipped" if fault.reason is Reason.REFUSED else "failed", fault.detail

    counts = Counter(dict.fromkeys(usual, 0))
    for item, (what, why) in zip(items, map_ahead(judged, items), strict=True):
        counts[what] += 1
        remark = why and printable(f"{what} {name_of(item)}: {why}")
        _show_progress(counts.total(), len(items), remark)
    return counts


def verdict_of(outcome: Outcome) -> Verdict:
    return "already cached" if outcome == "hit" else "compiled", ""


def _show_progress(done: int, total: int, remark: str) -> None:
    is_terminal = sys.stderr.isatty()
    if remark:
        print(f"\r\x1b[K{remark}" if is_terminal else remark, file=sys.stderr)
    if is_terminal:
        bar = "#" * (_BAR_WIDTH * done // total)
        end = "\n" if done == total else ""
        print(f"\r[{bar:<{_BAR_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)
