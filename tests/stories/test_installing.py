"""`install` and the hooks cost a program nothing until it compiles."""

import json
import subprocess
import sys

import pytest

import cukiln
from tests.support import programs, releases
from tests.support.kernels import export, filling, stock


@pytest.mark.quick
def test_a_framework_that_the_program_has_blocked_is_passed_over(online, cold, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    expected = stock(kernel := cold())
    cukiln.install()
    with online.expect_runs(frontend=1, assembler=1):
        assert export(kernel) == expected


@pytest.mark.quick
def test_a_broken_local_cache_is_not_reported_before_a_compile(
    cold, tmp_path, monkeypatch, warnings_of
):
    (not_a_folder := tmp_path / "file").touch()
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(not_a_folder))
    monkeypatch.setenv("CUKILN_URL", "off")
    cukiln.install()
    assert not warnings_of()
    export(cold())
    assert ["local cache unusable" in each for each in warnings_of()] == [True]


def test_cuda_tile_under_run_takes_no_url_from_an_outer_install(online, write, tmp_path):
    code = f"export(load({write(filling()).__file__!r}).kernel)"
    inherited = {"_CUKILN_PARENTS_URL": "off", "_CUKILN_RUN_LOG": tmp_path / "log"}
    path = f"{cukiln.__path__[0]}/_bootstrap:{programs.ROOT}"
    programs.reports(programs.start(code, PYTHONPATH=path, **inherited))
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [line["outcome"] for line in lines if line["kind"] == "compile"] == ["compiled"]


def test_a_process_that_ends_abruptly_has_kept_what_it_learnt_of_the_assembler(write, tmp_path):
    """The children of multiprocessing end in this way."""
    code = f"""
        started = []
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        cukiln.Client().compile(load({write(filling()).__file__!r}).kernel, signature(), "sm_90")
        print(len(started), flush=True)
        os._exit(0)
    """
    variables = {"CUKILN_URL": "off", "CUKILN_CACHE_DIR": tmp_path}
    [[first], [second]] = (programs.reports(programs.start(code, **variables)) for _ in range(2))
    assert (first > 0, second) == (True, 0)


def test_a_triton_sweep_goes_on_if_our_code_can_no_longer_be_imported(tmp_path):
    """A program that has given up root may be unable to read it."""
    (program := tmp_path / "program.py").write_text("""
import sys
from tests.support.with_triton import *

cukiln.install()
sys.modules["cukiln._serve"] = None
use_mock_gpu(events := [])

@triton.autotune([triton.Config({}, warps) for warps in (2, 1)], [])
@triton.jit
def kernel(x):
    tl.store(x, 1)

kernel[(1,)](Tensor(events))
print(kernel.best_config.num_warps)
""")
    variables = {"PYTHONPATH": releases.path_with(releases.triton()), "CUKILN_URL": "off"}
    environment = programs.environment(TRITON_CACHE_DIR=tmp_path / "triton", **variables)
    ran = subprocess.run([sys.executable, program], env=environment, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr.count("using the stock compiler")) == ("1\n", 1), ran.stderr
