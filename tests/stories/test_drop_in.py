"""`cukiln-tileiras` against the real tileiras, in each frontend's spelling."""

import hashlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from cukiln_compilers.cutile.adapter.versions import empty_modules
from tests.support import programs
from tests.support.assemblers import REAL
from tests.support.environments import environment_with
from tests.support.kernels import bytecode, export, filling, remapped_names, signature
from tests.support.network import Relay
from tests.support.releases import older_tileiras
from tests.support.service import CUKILN
from tests.support.users import NOBODY, relay_of

DROP_IN = [sys.executable, "-P", "-m", "cukiln._drop_in"]
REMARKS = "--remark-format=yaml --remarks=all --remarks-output-file=remarks.yaml"
CACHED = {
    "cutile-rs": "--gpu-name sm_90 --opt-level 2 --lineinfo --sanitize=memcheck -o out in",
    "cutile-rs, debug": "--gpu-name sm_90 --opt-level 0 --device-debug -o out in",
    "cutile-rs, probe": "--gpu-name sm_120 -o out in",
    "cuda-tile": f"in -o out --gpu-name sm_90 -O3 --lineinfo {REMARKS}",
    "cuTile.jl": "in -o out --gpu-name sm_100 -O1 --lineinfo",
    "Triton": "--gpu-name=sm_80 --opt-level=3 in -o out",
    "aliases": "--arch sm_90 -O0 in -g --lineinfo --output-file=out",
}
PASSED_ON = [
    "in -o out --gpu-name sm_90 -g",
    "in -o out --gpu-name sm_90 --no-such-flag",
    "in -o out --gpu-name sm_90 --host-os=linux",
    "in -o out --gpu-name sm_90 -O1 -O2",
    "in -o out --gpu-name sm_90 --lineinfo=false",
    "in -o out --gpu-name sm_90 -l in",
    "in -o out --gpu-name sm_90 --remarks=all",
    "in -o out",
    "missing -o out --gpu-name sm_90",
]


@pytest.fixture
def run(tmp_path_factory):
    """Gives all that a frontend could see: exit code, output, errors, and the files."""

    def run_in_a_new_folder(program, arguments, module=b"", **variables):
        folder = tmp_path_factory.mktemp("run")
        (folder / "in").write_bytes(module)
        environment = programs.environment(**variables)
        command = [*program, *arguments.split()]
        ran = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        # The real one orders its remarks differently from run to run.
        if "remarks.yaml" in files:
            files["remarks.yaml"] = b"".join(sorted(files["remarks.yaml"].splitlines()))
        return ran.returncode, sorted(ran.stdout.splitlines()), ran.stderr, files

    return run_in_a_new_folder


@pytest.fixture
def module(write):
    source = filling() + "    ct.store(x, (1,), ct.load(x, (2,), (16,)))\n"
    return bytecode(write(source).kernel, debug_info="line")


@pytest.fixture(scope="module")
def without_toolkit(tmp_path_factory):
    python = environment_with(
        tmp_path_factory.mktemp("bare"), "cukiln", "cukiln_compilers", "cukiln_core"
    )
    return [python, *DROP_IN[1:]]


@pytest.fixture(autouse=True)
def _no_toolkit_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)


@pytest.mark.parametrize("spelling", CACHED)
def test_a_miss_a_hit_and_a_local_hit_all_equal_the_real_one(
    online, run, module, new_cache, without_toolkit, spelling
):
    real, elsewhere = run([REAL], CACHED[spelling], module), new_cache()
    assert (real[0], "out" in real[3]) == (0, True)
    assert len(real[3].get("remarks.yaml", "none asked for")) > 10
    with online.expect_runs(frontend=0, assembler=1):
        assert run(DROP_IN, CACHED[spelling], module) == real
        for _ in ("hit", "local hit"):
            assert (
                run(without_toolkit, CACHED[spelling], module, CUKILN_CACHE_DIR=elsewhere) == real
            )


@pytest.mark.parametrize("arguments", PASSED_ON)
def test_what_it_does_not_understand_goes_to_the_real_one(online, run, module, arguments):
    before = online.stats()["reasons"].get("flag not understood", 0)
    with online.expect_runs(frontend=0, assembler=0):
        assert run(DROP_IN, arguments, module) == run([REAL], arguments, module)
    assert online.stats()["reasons"]["flag not understood"] == before + 1


def test_with_no_real_one_an_unknown_flag_is_an_error_and_never_dropped(
    online, run, module, without_toolkit
):
    code, _, errors, files = run(without_toolkit, "in -o out --gpu-name sm_90 --preview=x", module)
    assert (code, b"--preview=x" in errors, "out" in files) == (2, True, False)


def test_a_failure_comes_back_unchanged(online, run, write, without_toolkit):
    bad = bytecode(write(filling("ct.sum(ct.arange(512, dtype=ct.int8))")).kernel)
    real = run([REAL], CACHED["Triton"], bad)
    assert real[0] == 3
    assert (
        run(DROP_IN, CACHED["Triton"], bad) == real == run(without_toolkit, CACHED["Triton"], bad)
    )


@pytest.mark.parametrize(
    "arguments", ["in -o out --gpu-name sm_99", "in -o no/out --gpu-name sm_90"]
)
def test_an_unknown_target_and_an_unwritable_output_fail_as_the_real_one(
    online, run, module, arguments
):
    assert run(DROP_IN, arguments, module) == run([REAL], arguments, module)


@pytest.mark.parametrize("question", ["--version", "--list-versions"])
def test_it_answers_for_the_assembler_that_really_compiles(online, run, without_toolkit, question):
    assert run(DROP_IN, question) == run([REAL], question) == run(without_toolkit, question)


@pytest.mark.quick
def test_it_shares_entries_with_a_python_client(online, client, run, cold, new_cache):
    kernel = cold()
    cubin = client.compile(kernel, signature(), "sm_90").cubin
    with remapped_names():
        module = bytecode(kernel, debug_info="line")
    with online.expect_runs(frontend=0, assembler=0):
        served = run(DROP_IN, CACHED["cuda-tile"], module, CUKILN_CACHE_DIR=new_cache())
    assert served == run([REAL], CACHED["cuda-tile"], module)
    assert served[3]["out"] == cubin


@pytest.mark.quick
def test_an_outage_changes_nothing_that_a_frontend_sees(run, module):
    assert run(DROP_IN, CACHED["cuda-tile"], module) == run([REAL], CACHED["cuda-tile"], module)


def test_a_network_fault_never_fails_a_probe(online, run, module, without_toolkit):
    probe, empty = CACHED["cutile-rs, probe"], dict(empty_modules())["13.3"]
    with Relay(online.port) as relay:
        relay.fault = "refuse"
        assert run(DROP_IN, probe, empty, CUKILN_URL=relay.url)[0] == 0  # even in strict mode
        threading.Timer(2, setattr, (relay, "fault", None)).start()
        assert run(without_toolkit, probe, module, CUKILN_URL=relay.url)[0] == 0
        relay.fault = "refuse"
        assert run(without_toolkit, probe, empty, CUKILN_URL=relay.url)[0] == 0
        too_new = empty[:9] + b"\x63" + empty[10:]
        assert run(without_toolkit, probe, too_new, CUKILN_URL=relay.url)[0] != 0


def make_folder(command, folder):
    made = subprocess.run([*command, "tileiras-dir", folder], capture_output=True, text=True)
    assert made.stdout == f"{folder}\n", made.stderr
    return folder


def test_it_never_finds_itself(run, module, without_toolkit, tmp_path):
    """As Triton sets things up, with a wrapper around it ahead on the PATH too, and no server."""
    folder = make_folder([without_toolkit[0], *CUKILN[1:]], tmp_path / "drop in/bin")
    (tmp_path / "tileiras").write_text(f"#!/bin/sh\nexec '{folder}/tileiras' \"$@\"\n")
    (tmp_path / "tileiras").chmod(0o755)
    variables = {
        "PATH": os.pathsep.join(map(str, [tmp_path, folder, Path(REAL).parent, os.defpath])),
        "CUTILE_TILEIRAS_PATH": folder / "tileiras",
        "CUDA_HOME": folder.parent,
        "CUDA_ROOT": folder.parent,
    }
    for arguments in (CACHED["Triton"], PASSED_ON[2]):
        assert run([folder / "tileiras"], arguments, module, **variables) == run(
            [REAL], arguments, module
        )


def test_the_folder_has_the_disassembler_and_no_real_assembler_is_overwritten(tmp_path):
    assert (make_folder(CUKILN, tmp_path) / "tileirdisasm").exists()
    make_folder(CUKILN, tmp_path)
    (tmp_path / "tileiras").write_text("someone's own")
    refused = subprocess.run([*CUKILN, "tileiras-dir", tmp_path], capture_output=True, text=True)
    assert (refused.returncode, (tmp_path / "tileiras").read_text()) == (2, "someone's own")


def test_stock_cuda_tile_with_no_toolkit_drives_it(online, write, without_toolkit, tmp_path):
    folder = make_folder([without_toolkit[0], *CUKILN[1:]], tmp_path / "bin")
    kernels = write(filling())
    code = (
        f"print(json.dumps(hashlib.sha256(export(load({kernels.__file__!r}).kernel)).hexdigest()))"
    )
    variables = {"PATH": f"{folder}:{os.defpath}", "CUDA_TILE_CACHE_DIR": tmp_path / "its-cache"}
    before = online.stats()["cubins"]
    [digest] = programs.reports(programs.start(code, without_toolkit[0], **variables))
    assert digest == hashlib.sha256(export(kernels.kernel)).hexdigest()
    assert online.stats()["cubins"] > before


@pytest.mark.parametrize("variable", ["CUKILN_REAL_TILEIRAS", "CUDA_TOOLKIT_PATH"])
def test_it_finds_its_callers_own_assembler(run, write, variable):
    older = older_tileiras() / "nvidia/cu13"
    module = export(
        write(filling()).kernel, output_format="tileir_bytecode", bytecode_version="13.3"
    )
    given = {variable: older / "bin/tileiras" if "REAL" in variable else older}
    for arguments in ("--version", CACHED["cuTile.jl"]):
        real = run([older / "bin/tileiras"], arguments, module)
        assert run(DROP_IN, arguments, module, **given) == real != run([REAL], arguments, module)
    assert b"not a real tileiras" in run(DROP_IN, "--version", CUKILN_REAL_TILEIRAS="/no/such")[2]


def test_another_users_server_is_sent_nothing(run, module, service, without_toolkit):
    arguments = CACHED["Triton"]
    with relay_of(NOBODY, service.port) as theirs:
        assert run(DROP_IN, arguments, module, CUKILN_URL=theirs.url) == run(
            [REAL], arguments, module
        )
        status, _, errors, _ = run(without_toolkit, "--version", CUKILN_URL=theirs.url, PATH="")
        assert (status, b"another user's server" in errors) == (1, True)
        assert theirs.requests == []
