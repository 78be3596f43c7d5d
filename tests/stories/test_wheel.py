"""The wheel, installed into new virtual environments and used away from the checkout."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.programs import ROOT
from tests.support.service import Service

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True
    )
    return next(folder.glob("cukiln-*.whl"))


def installed(folder, *requirements):
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", *requirements], check=True)
    return folder / "bin"


def test_a_service_and_a_thin_client_do_the_readmes_job(wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    whole = installed(tmp_path / "whole", f"{wheel}[all]", "numpy")  # for the examples
    thin = installed(tmp_path / "thin", wheel, "numpy", "cuda-bindings")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    def said(programs, *words):
        variables = {"PATH": f"{programs}:{os.defpath}", "CUKILN_CACHE_DIR": f"{programs}/cache"}
        variables |= {"CUKILN_URL": service.url, "CUDA_HOME": ""}
        ran = subprocess.run(
            [programs / "cukiln", *words],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout + ran.stderr

    examples = "run", "--strict", "--", "python", "-m", "examples", "vector_add", "transpose"
    with Service(tmp_path / "data", "--workers", "1", cukiln=[whole / "cukiln"]) as service:
        assert "2 kernels: 2 compiled" in said(whole, *examples)
        assert "2 kernels: 2 local hit" in said(whole, *examples)
        assert "2 kernels: 2 hit" in said(thin, *examples)
        assert "none here" in said(thin, "doctor")
        assert "66.7%" in said(thin, "stats")
        assert "first seen" in said(thin, "why", "vector_add")
        for path in ("/", "/static/main.js", "/static/plotly.min.js", "/v1/dashboard/overview"):
            assert service.http.get(path).status_code == 200
    assert not {"cukiln", "cukiln-tileiras"} - set(os.listdir(thin))
    assert not list(thin.parent.glob("lib/*/site-packages/redis"))
