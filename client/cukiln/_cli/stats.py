"""Show the server's counts and its workers."""

import argparse
import json

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.tables import OUTCOME_LABELS, section
from cukiln_compilers.all_compilers import COMPILERS
from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

_WORK = (*(f"{stage}_runs" for stage in COMPILERS), "failed_runs", "uploads", "cubins")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    parser.add_argument("--json", action="store_true", help="print /v1/stats as it is")


def execute(arguments: argparse.Namespace) -> int:
    stats = api_at(arguments.url).call("/v1/stats")
    print(json.dumps(stats, indent=2) if arguments.json else _as_text(stats))
    return 0


def _as_text(stats: Json) -> str:
    rate = "no requests yet" if stats["hit_rate"] is None else f"{stats['hit_rate']:.1%}"
    outcomes = [(label, stats["outcomes"][name]) for name, label in OUTCOME_LABELS.items()]
    work = [(name.replace("_", " "), stats[name]) for name in _WORK]
    sections = [section("Requests", [*outcomes, ("hit rate", rate)]), section("Work", work)]
    if stats["reasons"]:
        sections.append(section("Left the fast path", stats["reasons"].items()))
    workers = [(worker["name"], _describe(worker)) for worker in stats["workers"]]
    workers += [(name, WORKER_MISMATCH) for name in stats["mismatched_workers"]]
    sections.append(section("Workers" if workers else "No workers", workers))
    return "\n\n".join(sections)


def _describe(worker: Json) -> str:
    toolchain, missing = Toolchain.from_json(worker["toolchain"]), worker["missing_confinement"]
    confinement = f"NOT CONFINED: no {' or '.join(missing)}" if missing else "confined"
    versions = ", ".join(
        each.describe(toolchain) for each in COMPILERS.values() if each.queues(toolchain)
    )
    gpus = "".join(f", GPU {target}" for target in worker["gpus"])
    return f"slots: {worker['slots']}, {versions}{gpus}, {confinement}"
