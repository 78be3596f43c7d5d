"""Show the server's hit rate, its other counts and its workers."""

import argparse
import json
from urllib.parse import urlencode

from cukiln._cli.arguments import add_server_url, api_at
from cukiln._cli.tables import OUTCOME_LABELS, printable, section
from cukiln._settings import read_settings
from cukiln_compilers.all_compilers import COMPILERS, STAGES
from cukiln_core.protocol import WORKER_MISMATCH
from cukiln_core.toolchains import Toolchain
from cukiln_core.values import Json

_WORK = (*(f"{stage}_runs" for stage in STAGES), "failed_runs", "uploads", "cubins")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_url(parser)
    parser.add_argument("--job", help="only the requests of this CUKILN_JOB")
    parser.add_argument("--json", action="store_true", help="print the server's reply as JSON")


def execute(arguments: argparse.Namespace) -> int:
    api = api_at(arguments.url, read_settings(arguments.url).job_label)
    if arguments.job is None:
        sections = _of_farm(stats := api.call("/v1/stats"))
    else:
        sections = _of_job(stats := api.call(f"/v1/job-stats?{urlencode({'job': arguments.job})}"))
    print(json.dumps(stats, indent=2) if arguments.json else "\n\n".join(sections))
    return 0


def _of_requests(stats: Json) -> list[str]:
    rate = "no requests yet" if stats["hit_rate"] is None else f"{stats['hit_rate']:.1%}"
    outcomes = [(label, stats["outcomes"][name]) for name, label in OUTCOME_LABELS.items()]
    sections = [section("Requests", [*outcomes, ("hit rate", rate)])]
    if stats["reasons"]:
        sections.append(section("Left the fast path", stats["reasons"].items()))
    return sections


def _of_job(stats: Json) -> list[str]:
    times = {"saved": stats["saved_seconds"], "spent": stats["compile_seconds"]}
    rows = [(name, f"{seconds:.1f} s") for name, seconds in times.items()]
    return [*_of_requests(stats), section("Compile time", rows)]


def _of_farm(stats: Json) -> list[str]:
    work = [(name.replace("_", " "), stats[name]) for name in _WORK]
    sections = [*_of_requests(stats), section("Work", work)]
    if uploaders := [(printable(name), count) for name, count in stats["uploaders"].items()]:
        sections.append(section("Uploads by writer", uploaders))
    workers = [(worker["name"], _describe(worker)) for worker in stats["workers"]]
    workers += [(name, WORKER_MISMATCH) for name in stats["mismatched_workers"]]
    return [*sections, section("Workers" if workers else "No workers", workers)]


def _describe(worker: Json) -> str:
    toolchain, missing = Toolchain.from_json(worker["toolchain"]), worker["missing_confinement"]
    confinement = f"NOT CONFINED: no {' or '.join(missing)}" if missing else "confined"
    versions = ", ".join(
        each.describe(toolchain) for each in COMPILERS.values() if each.queues(toolchain)
    )
    gpus = "".join(f", GPU {target}" for target in worker["gpus"])
    return f"slots: {worker['slots']}, {versions}{gpus}, {confinement}"
