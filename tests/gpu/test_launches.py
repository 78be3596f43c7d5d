"""An unmodified program, a server and a worker, with a real GPU."""

import re
import shutil
import subprocess
import sys

import pytest

from cukiln_core.mode import MODES
from examples import EXAMPLES
from tests.support import programs
from tests.support.service import CUKILN

MODE_VARIABLES = {
    name: {
        "CUTILE_JIT_DEBUG": "line" if mode.lineinfo else "none",
        "CUTILE_JIT_OPT_LEVEL": mode.level,
    }
    for name, mode in MODES.items()
    if name != "debug"
} | {"debug": {"CUTILE_JIT_DEBUG": "full"}}


def run(*command, **variables):
    ran = subprocess.run(
        [*CUKILN, "run", "--strict", "--", *command],
        env=programs.environment(**variables),
        cwd=programs.ROOT,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran


def tool(name):
    return shutil.which(name) or pytest.skip(f"this GPU machine has no {name}")


@pytest.mark.parametrize("mode", MODE_VARIABLES)
def test_results_are_right_and_a_second_process_compiles_nothing(
    online, no_prefetch, new_cache, mode
):
    """With prefetch, the server would compile ahead from the run in the mode before."""
    # Other tests compile the examples too.
    online.http.post("/v1/purges", json={"older_than": 0}).raise_for_status()
    for runs, outcome in ((len(EXAMPLES), "compiled"), (0, "hit")):
        with online.expect_runs(frontend=runs, assembler=runs):
            variables = MODE_VARIABLES[mode] | {"CUKILN_CACHE_DIR": new_cache()}
            ran = run(sys.executable, "-m", "examples", **variables)
        assert ran.stdout.count("matches its reference") == len(EXAMPLES)
        assert ran.stderr.startswith(f"cuKiln: 10 kernels: 10 {outcome}\n")


def test_the_launcher_and_the_client_share_an_entry(online, client):
    import dataclasses

    import cukiln

    example = EXAMPLES["rms_norm"]
    example = dataclasses.replace(example, kernel=example.kernel.replace_hints(occupancy=3))
    cukiln.install()
    with online.expect_runs(frontend=1, assembler=1):
        example.launch()
        assert client.compile(example.kernel, example.signature()).outcome == "local_hit"


def test_compute_sanitizer_runs_the_memcheck_build(online):
    command = [tool("compute-sanitizer"), "--error-exitcode", "9", sys.executable, "-m", "examples"]
    ran = run(*command, "vector_add", "softmax", CUTILE_JIT_SANITIZE="memcheck")
    assert ran.stdout.count("matches its reference") == 2
    assert "ERROR SUMMARY: 0 errors" in ran.stdout


def test_cuda_gdb_stops_in_an_inlined_helper_and_shows_its_caller(online):
    lines = (programs.ROOT / "examples/elementwise.py").read_text().splitlines()
    inside, caller = (
        next(number for number, line in enumerate(lines, 1) if text in line)
        for text in ("inner = GELU_SCALE", "activated = gelu(")
    )
    script = ["set breakpoint pending on", f"break elementwise.py:{inside}", "run", "bt", "kill"]
    debugger = [tool("cuda-gdb"), "-batch", *(word for step in script for word in ("-ex", step))]
    program = ["--args", sys.executable, "-m", "examples", "geglu"]
    output = run(*debugger, *program, CUTILE_JIT_DEBUG="full").stdout
    assert re.search(rf"#0 .* at \S*elementwise\.py:{inside}\n", output), output
    assert re.search(rf"#1 .* at \S*elementwise\.py:{caller}\n", output), output
    assert lines[inside - 1].strip() in output
