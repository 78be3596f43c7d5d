"""A framework and its compiler are added with one folder, tests/toy, and one line."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import programs
from tests.support.network import unused_url
from tests.support.service import CUKILN, Service, wait_until

REGISTRY_LINE = '    Framework("toy", hooks="toylang"),\n'
TOYC = """#!/bin/sh
cat >text && grep -q wrong text && echo "error: it is wrong" >&2 && exit 1
tr a-z A-Z <text >object && cat -n text >listing
"""
TOYLANG = """
from cukiln_compilers.toy.compiler import run_toyc
def build(name, text): return run_toyc("toyc", text)
"""
PROGRAM = "import sys, toylang; print(toylang.build('greet', sys.argv[1]))"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A service that runs a copy of the compilers' package, to which the toy has been added."""
    root = tmp_path_factory.mktemp("toy")
    package = shutil.copytree(
        programs.ROOT / "compilers/cukiln_compilers", root / "cukiln_compilers"
    )
    shutil.copytree(programs.ROOT / "tests/toy", package / "toy")
    registry, start = package / "__init__.py", "FRAMEWORKS = (\n"
    registry.write_text(registry.read_text().replace(start, start + REGISTRY_LINE))
    (root / "toylang.py").write_text(TOYLANG)
    (root / "bin").mkdir()
    (root / "bin/toyc").write_text(TOYC)
    (root / "bin/toyc").chmod(0o755)
    variables = {"PYTHONPATH": str(root), "PATH": f"{root}/bin:{os.environ['PATH']}"}
    with Service(root / "data", "--workers", "1", **variables) as service:
        service.variables = variables | {"CUKILN_URL": service.url}
        yield service


@pytest.fixture
def build(toy, tmp_path, new_cache):
    """Runs the toy's program on a new machine, checks its outputs, and gives the summary."""

    def run(text, *flags, **variables):
        command = [*CUKILN, "run", "--json", tmp_path / "summary", *flags, "--"]
        command += [sys.executable, "-c", PROGRAM, text]
        given = os.environ | toy.variables | {"CUKILN_CACHE_DIR": str(new_cache())} | variables
        outputs = {"object": text.upper().encode(), "listing": f"     1\t{text}".encode()}
        assert subprocess.check_output(command, env=given, text=True) == f"{outputs}\n"
        summary = json.loads((tmp_path / "summary").read_text())
        [outcome] = [name for name, count in summary["outcomes"].items() if count]
        return summary | {"outcome": outcome}

    return run


def test_a_worker_compiles_it_once_and_then_it_hits(build, new_cache):
    same_machine = {"CUKILN_CACHE_DIR": str(new_cache())}
    runs = [build("hello", "--strict", **each) for each in (same_machine, same_machine, {})]
    assert [each["outcome"] for each in runs] == ["compiled", "local_hit", "hit"]


def test_a_client_uploads_it_to_a_server_with_no_worker(toy, build, tmp_path):
    with Service(tmp_path / "data", "--workers", "0", **toy.variables) as alone:
        runs = [build("uploaded", "--strict", CUKILN_URL=alone.url) for _ in range(2)]
    assert [each["outcome"] for each in runs] == ["compiled", "hit"]


def test_a_failure_is_counted(toy, new_cache):
    command = [*CUKILN, "run", "--", sys.executable, "-c", PROGRAM, "wrong"]
    given = os.environ | toy.variables | {"CUKILN_CACHE_DIR": str(new_cache())}
    ran = subprocess.run(command, env=given, capture_output=True, text=True)
    assert ran.returncode == 1 and "greet failed: error: it is wrong" in ran.stderr


def test_it_falls_back_in_an_outage(build):
    summary = build("away", CUKILN_URL=unused_url())
    assert (summary["outcome"], summary["reasons"]) == ("fallback", {"server away": 1})


def test_its_own_reason_is_counted(toy, build):
    reason = "the toy text is random"
    assert build("random", "--strict")["reasons"] == {reason: 1}
    assert wait_until(lambda: toy.stats()["reasons"].get(reason)) == 1


@pytest.mark.parametrize("made_by", ["run", "export"])
def test_a_bundle_serves_a_machine_with_no_server_and_no_compiler(toy, build, tmp_path, made_by):
    bundle, text = str(tmp_path / "bundle"), f"bundled by {made_by}"
    build(text, *(["--export", bundle] if made_by == "run" else []))
    if made_by == "export":
        command = [*CUKILN, "export", bundle, "--job", os.environ["CUKILN_JOB"]]
        subprocess.run(command, env=os.environ | toy.variables, check=True)
    bare = {"CUKILN_URL": "off", "CUKILN_BUNDLES": bundle, "PATH": os.environ["PATH"]}
    assert build(text, "--strict", **bare)["outcome"] == "local_hit"


def test_a_miss_is_explained(build):
    build("before")
    [miss] = build("after")["misses"]
    assert miss == "greet missed: the text changed"
