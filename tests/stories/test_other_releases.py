"""Real cuda-tile releases that the adapter does not know. `RELEASES` may name more of them."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support import programs, projects
from tests.support.assemblers import wrapper
from tests.support.environments import environment_with
from tests.support.network import unused_url
from tests.support.projects import checkout, outcome, run, run_stock
from tests.support.releases import older_cuda_tile, older_tileiras, path_with
from tests.support.service import CUKILN


@pytest.fixture(scope="module", params=os.environ.get("RELEASES", "1.3.0 1.5.0").split())
def release(request):
    return older_cuda_tile(request.param)


@pytest.fixture
def source(tmp_path):
    return checkout(tmp_path / "one")


def test_it_gets_stocks_cubin_and_a_second_process_hits(
    online, release, source, new_cache, tmp_path
):
    stock, disk = (
        run_stock(release, source).stdout,
        {"CUDA_TILE_CACHE_DIR": tmp_path / "theirs"},
    )
    with online.expect_runs(frontend=0, assembler=1):
        runs = [run(release, source, **disk), run(release, source, **disk)]
        runs.append(run(release, source, CUKILN_CACHE_DIR=new_cache()))
    assert [outcome(ran) for ran in runs] == ["1 compiled", "1 local hit", "1 hit"]
    assert len(stock) == 65 and {ran.stdout for ran in runs} == {stock}
    assert runs[0].stderr.count("is cached at the assembler; the source route, modes") == 1
    assert "1 left the fast path: unknown cuda-tile" in runs[0].stderr
    assert " s  kernel missed: " in runs[0].stderr


def test_checkouts_share_and_exported_bytecode_keeps_real_paths(online, release, source, tmp_path):
    other = shutil.copytree(source.parent, tmp_path / "other") / "src"
    first, second = (run(release, each) for each in (source, other))
    assert (outcome(first), outcome(second)) == ("1 compiled", "1 local hit")
    as_bytecode = {"arguments": ["sm_90", "tileir_bytecode"]}
    ours, stock = (run(release, source, flags=flags, **as_bytecode) for flags in ((), None))
    assert ours.stdout == stock.stdout != ""


def test_an_outage_ends_in_stocks_cubin(release, source):
    ran = run(release, source, CUKILN_URL=unused_url())
    assert (outcome(ran), ran.stdout) == ("1 fallback", run_stock(release, source).stdout)


@pytest.mark.parametrize("fault", ["kernel", "timeout"])
def test_the_assemblers_errors_are_stocks(online, release, source, fault):
    file, variables = source / "shop/ops/fill.py", {}
    if fault == "timeout":  # a worker's result could come before the limit is noticed
        variables |= {"CUKILN_URL": "off", "CUKILN_STRICT": 0}
    else:
        file.write_text(
            file.read_text() + "    ct.store(x, (0,), ct.zeros((1 << 25,), ct.float32))\n"
        )
    code = f"""{projects.EXPORT}
from shop.ops.fill import kernel
from cuda.tile._cext import default_tile_context
default_tile_context.config.compiler_timeout_sec = {0.001 if fault == "timeout" else None}
try:
    export(kernel)
except ct.TileError as error:
    print(type(error).__name__, error)
"""
    ours, stock = (run(release, source, code=code, flags=f, **variables).stdout for f in ((), None))
    ours, stock = (re.sub(r"offset \d+", "", each) for each in (ours, stock))  # paths have lengths
    assert ours == stock and ours.startswith("TileCompiler")


def test_a_place_in_the_assemblers_message_gets_its_real_path_back(release, source, tmp_path):
    complaint = """echo 'loc("shop/ops/fill.py":4:2): error: no' >&2; exit 5"""
    assembler = wrapper(tmp_path / "tileiras", complaint)
    ran = run(release, source, CUTILE_TILEIRAS_PATH=assembler)
    assert f"{source}/shop/ops/fill.py" in ran.stderr.partition("TileCompilerExecutionError: ")[2]


def test_with_no_tileiras_the_drop_in_on_the_path_serves_it(
    online, release, source, tmp_path, monkeypatch
):
    stock = run_stock(release, source).stdout
    python = environment_with(tmp_path / "bare", "cukiln", "cukiln_compilers", "cukiln_core")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    shim = subprocess.check_output([python, "-m", "cukiln", "tileiras-dir"], text=True, env={})
    ran = run(release, source, python=python, PATH=f"{shim.strip()}:{os.defpath}")
    assert (ran.stdout, outcome(ran)) == (stock, "1 compiled")


def test_the_drop_in_on_the_path_still_leads_to_the_named_real_one(release, source, tmp_path):
    older = older_tileiras()
    python = environment_with(tmp_path / "bare", "cukiln", "cukiln_compilers", "cukiln_core")
    shim = subprocess.check_output([python, "-m", "cukiln", "tileiras-dir"], text=True, env={})
    variables = {"PATH": f"{shim.strip()}:{os.defpath}", "CUDA_HOME": ""}
    variables["CUKILN_REAL_TILEIRAS"] = older / "nvidia/cu13/bin/tileiras"
    ran = run(release, source, python=python, **variables)
    assert ran.stdout == run_stock(release, older, source).stdout != ""


def test_the_doctor_says_what_it_lacks_and_finds_no_fault(online, release):
    environment = programs.environment(PYTHONPATH=path_with(release))
    said = subprocess.check_output([*CUKILN, "doctor"], env=environment, text=True)
    assert "is cached at the assembler" in said and "FIX" not in said


@pytest.mark.parametrize(
    "change",
    [
        (
            "run(command + flags, env=env, check=True, capture_output=True,",
            "check_output(command + flags, env=env,",
        ),
        (
            "import subprocess",
            "import subprocess as sp\nsubprocess = type('S', (), dict(vars(sp)))",
        ),
    ],
    ids=["another function", "another module"],
)
def test_a_release_that_starts_tileiras_in_a_new_way_is_left_alone(
    online, source, tmp_path, change
):
    future = shutil.copytree(older_cuda_tile("1.5.0"), tmp_path / "future")
    text = (file := future / "cuda/tile/_compile.py").read_text()
    file.write_text(text.replace(*change, 1))
    ran = run(future, source, CUKILN_STRICT=0)
    assert ran.stdout == run(future, source, flags=None).stdout != ""
    assert "starts tileiras in a new way" in ran.stderr and "no kernel was served" in ran.stderr
    assert run(future, source).returncode == 1
