"""Compile recorded requests again on idle workers: for other targets, modes or a new toolchain."""

import argparse
import functools
import itertools
import re
import sys
from collections import Counter
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from cukiln._cli.arguments import add_server_url, api_of
from cukiln._cli.tables import section
from cukiln_core.errors import CacheError, ConfigurationError
from cukiln_core.limits import MAX_LISTED
from cukiln_core.mode import MODES
from cukiln_core.reasons import Reason
from cukiln_core.replies import Failure
from cukiln_core.requests import TARGET_PATTERN
from cukiln_core.values import Json

if TYPE_CHECKING:
    from cukiln._api import Api

_BAR_WIDTH = 30


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="only what ran under this CUKILN_JOB")
    parser.add_argument(
        "--top", type=int, metavar="N", help="the N most used (default: 100, or all of a job)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    add_selection(parser)
    parser.add_argument("--target", action="append", help="such as sm_100; may be repeated")
    parser.add_argument("--mode", action="append", choices=MODES, help="may be repeated")
    parser.add_argument(
        "--new-toolchain", action="store_true", help="use the farm's newest compilers"
    )


def execute(arguments: argparse.Namespace) -> int:
    from cukiln._ahead import Ahead

    for target in arguments.target or ():
        if not re.fullmatch(TARGET_PATTERN, target):
            raise ConfigurationError(f"a target looks like sm_90, not {target!r}")
    api = api_of(arguments)
    work = [
        (recorded, {"target": target, "mode": mode, "new_toolchain": arguments.new_toolchain})
        for recorded, target, mode in itertools.product(
            selected(api, arguments), arguments.target or [None], arguments.mode or [None]
        )
    ]
    counts = Counter({"compiled": 0, "already cached": 0})
    with Ahead() as ahead:
        results = [ahead.submit(functools.partial(_replay, api, *each)) for each in work]
        for done, ((recorded, _), result) in enumerate(zip(work, results, strict=True), 1):
            what, why = result()
            counts[what] += 1
            show_progress(done, len(work), why and f"{what} {recorded['kernel']!r}: {why}")
    print(section("Prewarmed", counts.items()))
    return 1 if counts["failed"] or counts["skipped"] == len(work) else 0


def selected(api: "Api", arguments: argparse.Namespace) -> list[Json]:
    usual = 100 if arguments.job is None else MAX_LISTED
    query = {"limit": usual if arguments.top is None else arguments.top}
    query |= {} if arguments.job is None else {"job": arguments.job}
    if not (recorded := api.call(f"/v1/requests?{urlencode(query)}")):
        whose = "" if arguments.job is None else f" for the job {arguments.job!r}"
        raise ConfigurationError(f"no request is recorded{whose}")
    return list(recorded)


def _replay(api: "Api", recorded: Json, changes: Json) -> tuple[str, str]:
    try:
        outcome = api.replay(recorded["key"], changes)
    except Failure as failure:
        return "failed", why_not(failure)
    except CacheError as fault:
        return "skipped" if fault.reason is Reason.REFUSED else "failed", fault.detail
    return "already cached" if outcome == "hit" else "compiled", ""


def why_not(setback: CacheError | Failure) -> str:
    if isinstance(setback, CacheError):
        return setback.detail
    return setback.log.strip().partition("\n")[0] or setback.kind


def show_progress(done: int, total: int, remark: str) -> None:
    is_terminal = sys.stderr.isatty()
    if remark:
        print("\r\x1b[K" * is_terminal + remark, file=sys.stderr)
    if is_terminal:
        bar = "#" * (_BAR_WIDTH * done // total)
        end = "\n" * (done == total)
        print(f"\r[{bar:<{_BAR_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)
