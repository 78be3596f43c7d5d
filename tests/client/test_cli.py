import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.kernels import filling
from tests.support.runs import command
from tests.support.service import CUKILN

EXPORT = "from tests.support.kernels import *; export(load({!r}).kernel)"


def test_run_serves_a_program_and_its_python_children(online, write, new_cache):
    child = EXPORT.format(write(filling()).__file__)
    parent = (
        f"{child}; import subprocess, sys; subprocess.check_call([sys.executable, '-c', {child!r}])"
    )
    with online.expect_runs(frontend=1, assembler=1):
        first = command("run", "--", sys.executable, "-c", parent)
        second = command("run", "--", sys.executable, "-c", child, CUKILN_CACHE_DIR=new_cache())
    assert first.returncode == 0
    assert first.stderr.startswith("cuKiln: 2 kernels: 1 local hit, 1 compiled\n")
    said = r"cuKiln: 1 kernel: 1 hit\n  cuTile  waited .* s\n  http\S+/#/runs/\w+\n"
    assert re.fullmatch(said, second.stderr)


@pytest.mark.parametrize(
    "first", ["cukiln.Client()", "cukiln.install()", "cukiln.CompileOptions().codegen"]
)
def test_run_works_for_a_program_that_uses_cukiln_before_cuda_tile(online, write, first):
    code = f"import cukiln; {first}; " + EXPORT.format(write(filling()).__file__)
    assert command("run", "--", sys.executable, "-c", code).stderr.startswith(
        "cuKiln: 1 kernel: 1 compiled\n"
    )


def test_run_falls_back_unless_it_is_strict(write):
    program = ["--", sys.executable, "-c", EXPORT.format(write(filling()).__file__)]
    strict, lenient = command("run", "--strict", *program), command("run", *program)
    assert strict.returncode == 1
    assert "CacheError: server away" in strict.stderr
    assert lenient.returncode == 0
    assert "1 kernel: 1 fallback\n" in lenient.stderr
    assert re.search(r"1 left the fast path: server away \(.*Connection refused\)", lenient.stderr)


def test_run_leaves_other_programs_as_they_are(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own sitecustomize', flush=True)")
    code = "import sys; print('cuda.tile' in sys.modules, sys.argv[1:]); sys.exit(7)"
    ran = command("run", "--", sys.executable, "-c", code, "--strict", "a b", PYTHONPATH=tmp_path)
    assert ran.returncode == 7
    assert ran.stdout.splitlines()[-2:] == ["own sitecustomize", "False ['--strict', 'a b']"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_run_passes_signals_on(number):
    words = [*CUKILN, "run", "--", "sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as running:
        running.stdout.readline()
        running.send_signal(number)
        assert running.wait(20) == 128 + number


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "said"),
    [
        (["run"], {}, 2, "name a program"),
        (["run", "--", "no-such-program"], {}, 127, "cannot run no-such-program"),
        (["run", "--", "true"], {"CUTILE_JIT_DEBUG": "yes"}, 2, "CUTILE_JIT_DEBUG"),
        (["stats"], {}, 1, "server away"),
        (["worker"], {}, 2, "--redis-cache-url"),
        (["serve", "--port", "http"], {}, 2, "not a number from 0 to 65535"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, variables, status, said):
    ran = command(*arguments, **variables)
    assert (ran.returncode, said in ran.stderr, "Traceback" in ran.stderr) == (status, True, False)


@pytest.mark.quick
def test_stats_prints_what_the_server_says(online):
    stats = json.loads(command("stats", "--json").stdout)
    assert stats == online.stats()
    text = command("stats").stdout
    assert f"assembler runs  {stats['assembler_runs']}\n" in text
    assert ", confined" in text


def test_run_passes_on_a_signal_that_comes_just_before_it_waits():
    """No handler runs between Python's last look at its signals and the system call."""
    code = """if True:
        import os, signal, subprocess, sys, threading
        from cukiln._cli.main import main
        start = subprocess.Popen.__enter__
        def start_and_signal(program):
            os.kill(os.getpid(), signal.SIGTERM)
            assert signal.SIGTERM in signal.sigpending()  # so that the wait itself finds it
            return start(program)
        subprocess.Popen.__enter__ = start_and_signal
        sys.argv[1:] = ["run", "--", "sleep", "60"]
        main()
    """
    assert (
        subprocess.run([sys.executable, "-c", code], timeout=30).returncode == 128 + signal.SIGTERM
    )


def test_run_counts_a_program_that_gives_up_root(online, write):
    """Anyone but root is refused the change, and the log's mode then has to show it."""
    code = f"""if True:
        import os, stat
        from tests.support.kernels import *
        kernel, log = load({write(filling()).__file__!r}).kernel, os.environ["_CUKILN_RUN_LOG"]
        launch_compile(kernel)
        assert os.stat(log).st_mode & stat.S_IWOTH
        if os.getuid() == 0:
            os.setuid(65534)
        launch_compile(kernel)
    """
    assert (
        "cuKiln: 2 kernels"
        in command("run", "--", sys.executable, "-c", code, CUKILN_STRICT=0).stderr
    )


def test_run_writes_its_summary_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(["cat", pipe], stdout=subprocess.PIPE) as reader:
        assert command("run", "--json", pipe, "--", "true").returncode == 0
        assert json.load(reader.stdout)["hit_rate"] is None
