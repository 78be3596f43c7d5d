"""What `cukiln run` says of real programs."""

import os
import pty
import re
import shutil
import site
import subprocess
import sys

import pytest

from tests.support import programs
from tests.support.assemblers import wrapper
from tests.support.kernels import filling, new_number
from tests.support.runs import Run
from tests.support.service import CUKILN
from tests.support.with_cc import SLOW

TIMED = """
import subprocess, time
from tests.support.kernels import *
started = time.perf_counter()
{}
print("said", time.perf_counter() - started)
"""


@pytest.fixture
def run(tmp_path, new_cache):
    def finish(*command, flags=(), **variables):
        environment = programs.environment(**{"CUKILN_CACHE_DIR": new_cache()} | variables)
        return Run(command, flags, tmp_path / "summary.json", environment).finish()

    return finish


def advice_of(ran):
    return " ".join(each["text"] for each in ran.summary["advice"])


def test_the_wait_agrees_with_a_stopwatch_and_parallel_work_counts_once(online, run, tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.c").write_text(f"int n = {new_number()};\n{SLOW}")
    (tmp_path / "k.py").write_text(filling())
    build = ["make", "-sj4", "-C", str(tmp_path), *(f"{number}.o" for number in range(4))]
    link = [
        "gcc",
        "-shared",
        "-O1",
        "-o",
        str(tmp_path / "all.so"),
        *map(str, tmp_path.glob("[01].c")),
    ]
    steps = f"launch_compile(load({str(tmp_path / 'k.py')!r}).kernel)\n"
    steps += f"subprocess.check_call({build}); subprocess.run({link}, capture_output=True)"
    ran = run(sys.executable, "-c", TIMED.format(steps))
    assert ran.summary["waited"] == pytest.approx(ran.said[0], rel=0.1)
    rows = {row["name"]: row["outcomes"] for row in ran.summary["compilers"]}
    assert rows == {"nvcc, gcc or clang": {"compiled": 4, "fallback": 1}, "cuTile": {"compiled": 1}}
    assert re.search(r"\n  nvcc, gcc or clang  waited .*\n  cuTile .*\n  in all ", ran.errors)


def test_a_hit_saves_what_its_compile_took(online, run, write):
    code = TIMED.format(f"launch_compile(load({write(filling()).__file__!r}).kernel)")
    cold, warm = (run(sys.executable, "-c", code).summary for _ in "12")
    [(first, second)] = online.sql(
        "SELECT a.seconds, b.seconds FROM requests a JOIN requests b ON b.key = a.bytecode_key "
        "JOIN uses ON uses.key = a.key WHERE job = ?",
        os.environ["CUKILN_JOB"],
    )
    assert cold["saved"] == 0 <= warm["saved"] <= max(0, first + second - warm["waited"]) + 0.002


def test_a_cold_sweep_takes_a_few_lines(online, run, tmp_path):
    source = filling().replace("(x)", "(x, size: ct.Constant[int])").replace("(16,)", "(size,)")
    (tmp_path / "k.py").write_text(source.replace("def kernel", f"def swept{new_number()}"))
    code = f"""if True:
        import cukiln; from tests.support.kernels import *
        [kernel] = [v for k, v in vars(load({str(tmp_path / "k.py")!r})).items() if "swept" in k]
        cukiln.Client().compile_many((kernel, signature(array(), 2**n), "sm_90") for n in range(9))
    """
    ran = run(sys.executable, "-c", code)
    assert re.search(r"swept\d+ missed: .* \(9 requests in all\)", ran.errors)
    assert len(ran.errors.splitlines()) <= 5


def test_a_launcher_that_hides_our_sitecustomize_is_named(run, tmp_path):
    (tmp_path / "sitecustomize.py").touch()
    launcher = f'PYTHONPATH="{tmp_path}:$PYTHONPATH" exec "$@"'
    ran = run("sh", "-c", launcher, "-", sys.executable, "-c", "import cuda.tile")
    assert "no kernel was served" in ran.errors and "another sitecustomize" in ran.errors


def test_a_python_that_is_too_old_is_named(run):
    """No older Python need be installed, so this one claims to be."""
    code = f"import sys; sys.path += {site.getsitepackages()}; sys.version_info = (3, 10)"
    code += "; import sitecustomize"
    ran = run(sys.executable, "-S", "-c", f"{code}; import cuda.tile.compilation")
    assert "Python 3.10 imported cuda-tile, and was not served" in advice_of(ran)


@pytest.mark.parametrize(
    ("frontends", "cause"),
    [
        ("", "the program imported cuda-tile, and asked cuKiln for no kernel"),
        ("triton", "CUKILN_FRONTENDS leaves out cuda-tile, which the program imported"),
    ],
)
def test_a_run_that_served_nothing_says_why(run, frontends, cause):
    ran = run(sys.executable, "-c", "import cuda.tile", CUKILN_FRONTENDS=frontends)
    assert advice_of(ran) == cause and cause in ran.errors


@pytest.mark.parametrize(
    ("frontends", "cause"), [("", "put cukiln-cc before it"), ("cutile", "leaves out cc")]
)
def test_a_c_compiler_that_was_not_reached_is_explained(run, frontends, cause):
    assert cause in run(shutil.which("gcc"), "--version", CUKILN_FRONTENDS=frontends).errors


def test_a_jit_that_is_not_served_is_named_only_if_it_was_imported(run, tmp_path):
    """The real three take over a gigabyte, and only their names matter."""
    for module in ("jax/core", "cupy/cuda", "cutlass/cute/core"):
        (path := tmp_path / f"{module}.py").parent.mkdir(parents=True)
        path.touch()
    path = f"import sys; sys.path.append({str(tmp_path)!r}); "
    imported = run(sys.executable, "-c", f"{path}import jax.core, cupy.cuda, cutlass.cute.core")
    assert re.findall("does not serve (.*?);", advice_of(imported)) == ["JAX", "CuPy", "CuTe DSL"]
    assert "cannot reach" not in imported.errors
    mocked = "from unittest import mock\nwith mock.patch('builtins.open') as m: import jax.core"
    ran = run(sys.executable, "-c", f"{path}{mocked}\nassert not m.mock_calls")
    assert (ran.status, "JAX" in ran.errors) == (0, True)
    sought = run(sys.executable, "-c", f"{path}import importlib.util as u; u.find_spec('jax')")
    assert "JAX" not in sought.errors


def test_a_long_wait_shows_progress_only_on_a_terminal(run, write, tmp_path):
    slow = wrapper(tmp_path / "tileiras", 'case "$*" in *sm_90*) sleep 7;; esac')
    command = [
        sys.executable,
        "-c",
        TIMED.format(f"launch_compile(load({write(filling()).__file__!r}).kernel)"),
    ]
    given = {"CUKILN_URL": "off", "CUTILE_TILEIRAS_PATH": slow}
    ours, theirs = pty.openpty()
    with_terminal = f"import os, sys; os.login_tty({theirs}); os.execv(sys.argv[1], sys.argv[1:])"
    words = [sys.executable, "-c", with_terminal, *CUKILN, "run", "--", *command]
    with subprocess.Popen(words, env=programs.environment(**given), pass_fds=[theirs]):
        assert "so far" not in run(*command, **given).errors
    shown = os.read(ours, 10_000).decode()
    os.close(ours), os.close(theirs)
    assert re.match(r"cuKiln: waited \d+ s for compilers so far; now kernel \(cuTile\)\r\n", shown)
