"""A kernel has one key wherever its code lives, and its entry under an older key still hits."""

import shutil
import subprocess
import sys

import pytest

from tests.support import programs, projects
from tests.support.kernels import filling, new_number
from tests.support.projects import checkout, install_wheel, outcome, run
from tests.support.releases import first_release
from tests.support.service import CUKILN, Service

UNSENDABLE = "ct.static_eval(print('evaluated', file=__import__('sys').stderr) or {})"
CUDA_CPP = """
import cukiln, shop
source = '#include "value.h"\\n__global__ void k(int *p) { *p = VALUE; }'
options = cukiln.NvrtcOptions("sm_90", extra=[f"-I{shop.__path__[0]}/include"])
print(cukiln.Client().compile_nvrtc(source, options).key)
"""
each_route = pytest.mark.parametrize("route", ["source", "bytecode", "nvrtc"])


def project_for(route, root):
    source = checkout(root, UNSENDABLE.format(new_number()) if route == "bytecode" else None)
    return source, CUDA_CPP if route == "nvrtc" else projects.PROGRAM


@each_route
def test_a_checkout_a_copy_and_a_wheel_share_one_entry(online, route, tmp_path):
    source, code = project_for(route, tmp_path / "checkout")
    wheel = install_wheel(source, tmp_path / "lib/site-packages")
    copied = shutil.copytree(source, tmp_path / "app")
    runs = [run(path, code=code) for path in (source, wheel, copied)]
    assert [outcome(ran) for ran in runs] == ["1 compiled", "1 local hit", "1 local hit"]
    assert runs[0].stderr.count("evaluated") == (route == "bytecode")


def test_what_is_stored_under_a_projects_paths_still_hits(tmp_path, monkeypatch, new_cache):
    routes = [project_for(route, tmp_path / route) for route in ("source", "bytecode", "nvrtc")]
    (tmp_path / "first").mkdir()
    older, bundle = first_release(tmp_path / "first"), tmp_path / "bundle"
    monkeypatch.setenv("CUKILN_STRICT", "1")
    with Service(tmp_path / "data", "--workers", "1", PYTHONPATH=older) as service:
        monkeypatch.setenv("CUKILN_URL", service.url)
        stored = [run(source, older, code=code, CUKILN_JOB="old") for source, code in routes]
        assert [outcome(ran) for ran in stored] == ["1 compiled"] * 3
        export = [*CUKILN, "export", bundle, "--job", "old"]
        subprocess.run(export, env=programs.environment(PYTHONPATH=older), check=True)
    in_place = {"CUKILN_URL": "off", "CUKILN_BUNDLES": bundle, "CUKILN_CACHE_DIR": new_cache()}
    with Service(tmp_path / "data", "--workers", "1") as service:
        monkeypatch.setenv("CUKILN_URL", service.url)
        for (source, code), first in zip(routes, stored, strict=True):
            with service.expect_runs(frontend=0, assembler=0):
                runs = [
                    run(source, code=code, **each)
                    for each in ({}, {"CUKILN_CACHE_DIR": new_cache()}, in_place)
                ]
            assert [outcome(ran) for ran in runs] == ["1 local hit", "1 hit", "1 local hit"]
            assert {ran.stdout for ran in runs} == {first.stdout}


@pytest.mark.parametrize(
    "value", ["helper(7)", "helper(ct.static_eval(hash(7)))"], ids=["source", "bytecode"]
)
def test_running_a_cell_again_is_a_hit(online, value, tmp_path):
    cell = filling(value, "def helper(value):\n    return value + ct.bid(0)")
    code = f"""
        from IPython.core.interactiveshell import InteractiveShell
        shell, client = InteractiveShell.instance(), cukiln.Client()
        for _ in range(2):
            shell.run_cell({cell!r}, store_history=True).raise_error()
            kernel = shell.user_ns["kernel"]
            print(json.dumps(kernel._annotated_function.pyfunc.__code__.co_filename))
            report(client.compile(kernel, signature(), "sm_90"))
    """
    name, first, other_name, again = programs.reports(programs.start(code, IPYTHONDIR=tmp_path))
    assert name != other_name
    assert (first["outcome"], again["outcome"]) == ("compiled", "local_hit")


def test_a_program_under_gdb_gets_real_paths(online, tmp_path):
    source = checkout(tmp_path)
    code = f"{projects.EXPORT}\nfrom shop.ops.fill import kernel\n"
    # In one piece, since gdb's own messages share the output.
    code += f"print('has real paths: ' + str({bytes(source)!r} in export(kernel)))"
    (tmp_path / "program.py").write_text(code)
    gdb = ["gdb", "-nx", "-batch", "-ex", "run", "--args", sys.executable, tmp_path / "program.py"]
    environment = programs.environment()
    environment["PYTHONPATH"] += f":{source}"
    said = subprocess.check_output([*CUKILN, "run", "--", *gdb], env=environment, text=True)
    assert "has real paths: True" in said
    assert run(source, code=code).stdout == "has real paths: False\n"
