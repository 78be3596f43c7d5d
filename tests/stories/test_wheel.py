"""The wheel, installed into new virtual environments and used away from the checkout."""

import hashlib
import os
import shutil
import subprocess
import tomllib
import venv

import pytest

from tests.support.programs import ROOT
from tests.support.releases import cached, pip, pip_with_our_backend
from tests.support.service import Service

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip_with_our_backend("wheel", "--wheel-dir", folder, ROOT)
    return next(folder.glob("cukiln-*.whl"))


def installed(folder, *requirements):
    """Installs into a new environment. Only the dependencies are kept from an earlier run."""

    def install(environment, *flags):
        pip("--python", environment / "bin/python", "install", *flags, *requirements)

    def install_dependencies(kept):
        venv.create(environment := kept.with_name("environment"), symlinks=True)
        install(environment)
        pip("--python", environment / "bin/python", "uninstall", "--yes", "cukiln")
        next(environment.glob("lib/*/site-packages")).rename(kept)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [project["dependencies"], project["optional-dependencies"]]
    wanted += map(os.path.basename, requirements)
    name = f"dependencies-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:16]}"
    venv.create(folder, symlinks=True)
    [site_packages] = folder.glob("lib/*/site-packages")
    kept = cached(name, install_dependencies)
    shutil.copytree(kept, site_packages, copy_function=link_or_copy, dirs_exist_ok=True)
    install(folder, "--no-index")
    return folder / "bin"


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:  # they are on different file systems
        shutil.copy(source, target)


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
