"""Prints the seconds that one kind of compile takes in all: `cutile|triton|make`. Needs no GPU."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_UNITS = 8


def with_cutile() -> Callable[[], object]:
    from examples import EXAMPLES

    targets = "sm_80", "sm_90", "sm_100"
    return lambda: [each.export(target) for each in EXAMPLES.values() for target in targets]


def with_triton() -> Callable[[], object]:
    import triton

    from examples.with_triton.matmul import SIGNATURE, kernel

    def compile_one(tile: int, step: int, warps: int) -> object:
        source = triton.compiler.ASTSource(kernel, SIGNATURE, {"TILE": tile, "STEP": step})
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        return triton.compile(source, target, {"num_warps": warps})

    configs = [*itertools.product((32, 64, 128), (32, 64, 128), (4, 8))]
    return lambda: [*itertools.starmap(compile_one, configs)]


def with_make() -> Callable[[], object]:
    """Builds side by side, on two cores."""
    os.chdir(tempfile.mkdtemp(dir=os.environ["CUKILN_CACHE_DIR"]))
    for number in range(_UNITS):
        text = f'bool f{number}(char* s) {{ return regex_match(s, std::regex("{number}")); }}'
        Path(f"{number}.cpp").write_text(f"#include <regex>\n{text}\n")
    command = ["make", "-s", "-j2", "CXXFLAGS=-O2", *(f"{number}.o" for number in range(_UNITS))]
    return lambda: subprocess.run(command, check=True)


def main(kind: str) -> None:
    work = {"cutile": with_cutile, "triton": with_triton, "make": with_make}[kind]()
    started = time.perf_counter()
    work()
    print([time.perf_counter() - started])


if __name__ == "__main__":
    main(sys.argv[1])
