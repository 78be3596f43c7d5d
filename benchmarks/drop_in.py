"""A whole process of `cukiln-tileiras` that hits, beside the real tileiras."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from cuda.tile.compilation import export_kernel

from benchmarks.bench import Bench, interleaved
from benchmarks.figures import Figure, Target
from cukiln_compilers.tileiras.install import find_toolkit
from cukiln_core.replies import Outcome
from examples import EXAMPLES


def measure(bench: Bench) -> Iterator[Figure]:
    example, folder, warm = EXAMPLES["vector_add"], Path(bench.folder()), bench.caches()
    with (folder / "in").open("wb") as file:
        kinds = {"gpu_code": "sm_90", "output_format": "tileir_bytecode"}
        export_kernel(example.kernel, [example.signature()], file, **kinds)
    toolkit = find_toolkit()
    drop_in = shutil.which("cukiln-tileiras", path=Path(sys.executable).parent)
    drop_in = drop_in or shutil.which("cukiln-tileiras")
    assert toolkit and drop_in

    def timed(program: str, environment: dict[str, str]) -> float:
        command = [program, "in", "-o", "out", "--gpu-name", "sm_90", "-O3", "--lineinfo"]
        started = time.perf_counter()
        subprocess.run(command, env=environment, cwd=folder, check=True)
        return time.perf_counter() - started

    with bench.service(workers=1) as service:

        def ours(outcome: Outcome, caches: dict[str, str]) -> float:
            with service.expecting(outcome, 1):
                return timed(drop_in, bench.environment | service.variables | caches)

        ours("compiled", warm)
        peer, local, remote = interleaved(
            5 * bench.rounds,
            lambda: timed(toolkit.program, toolkit.environment()),
            lambda: ours("local_hit", warm),
            lambda: ours("hit", bench.caches()),
        )
    for name, samples in (("local cache", local), ("server, local cache empty", remote)):
        yield Figure(f"Drop-in hit: {name}", "ms", Target("times", most=0.6), samples, peer)
