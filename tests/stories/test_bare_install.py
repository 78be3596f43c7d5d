"""The thin client alone: cuda-tile without its assembler, and nothing of the server."""

import hashlib
import importlib.metadata
import os
import subprocess

import pytest

from tests.support import programs
from tests.support.environments import environment_with
from tests.support.kernels import filling, stock
from tests.support.network import Relay
from tests.support.service import CUKILN


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    packages = ("cukiln", "cukiln_compilers", "cukiln_core", "cukiln_server", "cukiln_worker")
    return environment_with(tmp_path_factory.mktemp("bare"), *packages)


@pytest.fixture(autouse=True)
def _no_toolkit_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_a_bare_install_requires_only_cuda_tile_and_h11():
    required = importlib.metadata.requires("cukiln")
    assert [name for name in required if "extra ==" not in name] == ["cuda-tile", "h11>=0.16"]


@pytest.mark.parametrize(
    "unsendable", ["", " + ct.static_eval(hash(0))"], ids=["source", "bytecode"]
)
def test_a_client_with_no_assembler_gets_stocks_cubin(online, bare_python, write, unsendable):
    module = write(filling(f"7{unsendable}"))
    code = f"""
        from cukiln_compilers.tileiras.install import find_toolkit
        assert find_toolkit() is None
        cukiln.install()
        print(json.dumps(hashlib.sha256(export(load({module.__file__!r}).kernel)).hexdigest()))
    """
    expected = hashlib.sha256(stock(module.kernel)).hexdigest()
    assert programs.reports(programs.start(code, bare_python)) == [expected]


def test_with_no_assembler_and_no_server_the_error_says_both(bare_python, write):
    ran = programs.finish(
        programs.start(programs.compiling(write(filling()).__file__), bare_python)
    )
    assert "server away" in ran.stderr.splitlines()[-1]
    assert "this machine has no tileiras" in ran.stderr.splitlines()[-1]


def test_serve_names_the_missing_extra(bare_python):
    ran = subprocess.run([bare_python, "-m", "cukiln", "serve"], capture_output=True, text=True)
    assert (ran.returncode, "`server` extra" in ran.stderr) == (2, True)


def test_run_serves_an_environment_that_has_no_cukiln(online, write, tmp_path):
    code = (
        f"from tests.support.kernels import *; export(load({write(filling()).__file__!r}).kernel)"
    )
    command = [*CUKILN, "run", "--", environment_with(tmp_path), "-c", code]
    ran = subprocess.run(command, env=programs.environment(), capture_output=True, text=True)
    assert ran.stderr.startswith("cuKiln: 1 kernel: 1 compiled\n")


def test_run_lends_all_that_a_program_behind_a_proxy_needs_and_no_more(online, write, tmp_path):
    code = f"""if True:
        import importlib.util
        assert not importlib.util.find_spec("httpx")
        from tests.support.kernels import *
        export(load({write(filling()).__file__!r}).kernel)"""
    command = [*CUKILN, "run", "--", environment_with(tmp_path), "-c", code]
    with Relay(online.port) as proxy:
        variables = programs.environment(http_proxy=proxy.url)
        ran = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert ran.stderr.startswith("cuKiln: 1 kernel: 1 compiled\n")
        assert f"{online.url}/v1/compile/source" in [p.partition("?")[0] for p in proxy.paths()]
