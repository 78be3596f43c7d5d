"""Runs the examples on the GPU and checks their results. With no GPU, compiles them."""

import argparse
import time

from examples import EXAMPLES
from examples.device import has_gpu


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXAMPLES))
    parser.add_argument("--target", help="only compile, for this GPU (with none here: sm_90)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(EXAMPLES):
        parser.error(f"no example is named {min(unknown)}; choose from {', '.join(EXAMPLES)}")
    target = arguments.target or (None if has_gpu() else "sm_90")
    if target and not arguments.target:
        print(f"No GPU here, so the kernels are compiled for {target} and not run.")
    for name in arguments.names or EXAMPLES:
        started = time.perf_counter()
        if target:
            result = f"compiled: {len(EXAMPLES[name].export(target)) / 1000:5.0f} kB"
        else:
            EXAMPLES[name].launch()
            result = "matches its reference"
        print(f"{name:<20} {result} {time.perf_counter() - started:7.3f} s", flush=True)


if __name__ == "__main__":
    main()
