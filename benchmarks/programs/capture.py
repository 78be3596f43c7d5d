"""Seconds to capture and key a kernel that calls this many helpers: `COUNT`."""

import runpy
import sys
import tempfile
import time
from pathlib import Path

from cukiln._settings import read_settings
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.adapter.capture import capture
from cukiln_compilers.cutile.adapter.snapshot import Snapshots
from cukiln_compilers.cutile.adapter.versions import oldest_toolchain
from cukiln_compilers.paths import FileNames
from cukiln_core.mode import MODES
from cukiln_core.requests import Assembly, key_of
from examples import EXAMPLES


def source_with(helpers: int) -> str:
    lines = ["import cuda.tile as ct"]
    for n in range(helpers):
        lines += [f"SCALE_{n} = {n}.5", f"def step_{n}(x):", f"    return ct.exp(x) * SCALE_{n}"]
    lines += ["@ct.kernel", "def kernel(a, b, out, TILE: ct.Constant[int]):"]
    lines += ["    x = ct.load(a, (0,), (TILE,))"]
    lines += [f"    x = step_{n}(x)" for n in range(helpers)]
    return "\n".join([*lines, "    ct.store(out, (0,), x)\n"])


def main(helpers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "helpers.py")).write_text(source_with(helpers))
        module = runpy.run_path(str(file))
        call = KernelCall.of_kernel(module["kernel"], EXAMPLES["vector_add"].signature(), "sm_90")
        assembly, toolchain = Assembly("", "sm_90", MODES["O3+line"], False), oldest_toolchain("")
        names, started = FileNames(read_settings().path_map), time.perf_counter()
        request, _ = capture(call, assembly, toolchain, names, Snapshots())
        key_of(request)
        print(time.perf_counter() - started)
    assert len(request.functions) == helpers + 1


if __name__ == "__main__":
    main(int(sys.argv[1]))
