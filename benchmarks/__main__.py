"""Measures cuKiln beside its peers, and prints medians, ranges and ratios. Use an idle machine."""

import argparse
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks import (
    busy,
    cold,
    compiling_ahead,
    dashboard,
    drop_in,
    frozen,
    gpu,
    growth,
    prefetch,
    serving,
    start_up,
    storage,
    summary,
    with_cc,
    with_torch,
    with_triton,
)
from benchmarks.bench import CORES, Bench
from benchmarks.figures import HEAD
from examples.device import has_gpu

_ANYWHERE = {
    "start-up": start_up.measure,
    "distance": prefetch.measure_distance,
    "batches": prefetch.measure_batches,
    "cold": cold.measure,
    "ahead": compiling_ahead.measure,
    "crowd": cold.measure_crowd,
    "sweep": cold.measure_sweep,
    "frozen": frozen.measure,
    "serving": serving.measure,
    "store": storage.measure,
    "stampede": storage.measure_stampede,
    "large-requests": storage.measure_large_requests,
    "busy": busy.measure,
    "drop-in": drop_in.measure,
    "growth": growth.measure,
    "dashboard": dashboard.measure,
    "summary": summary.measure,
}
if shutil.which("ccache"):
    _ANYWHERE["cc"] = with_cc.measure
if find_spec("triton"):
    _ANYWHERE["triton-cold"] = with_triton.measure_cold
    if all(map(find_spec, ("torch", "fla", "liger_kernel"))):
        _ANYWHERE["triton"] = with_triton.measure_libraries
if find_spec("torch"):
    _ANYWHERE["torch"] = with_torch.measure
    if find_spec("transformers"):
        _ANYWHERE["torch-public"] = with_torch.measure_public_model
_SUITES = _ANYWHERE | {"launch": gpu.measure_launch, "tuning": gpu.measure_tuning}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_SUITES))
    parser.add_argument("--rounds", type=int, default=3, help="of slow work (default: 3)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw start-up into this PNG")
    parser.add_argument(
        "--postgres", default="", metavar="URL", help="an empty database for dashboard"
    )
    arguments = parser.parse_args()
    possible = _SUITES if has_gpu() else _ANYWHERE
    if unknown := set(arguments.names) - set(possible):
        parser.error(f"cannot run {min(unknown)}; this machine can run {', '.join(possible)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    print(f"{CORES} cores, Python {sys.version.split()[0]}. Medians, and their ranges.\n\n{HEAD}")
    missed = 0
    for name in arguments.names or possible:
        with tempfile.TemporaryDirectory(prefix="cukiln-bench-") as root:
            bench = Bench(Path(root), arguments.rounds, arguments.plot, arguments.postgres)
            for figure in possible[name](bench):
                print(figure.row(), flush=True)
                missed += not figure.is_met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
