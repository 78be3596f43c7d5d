"""The manual's shell blocks, run by a shell against one service, with their blanks filled in."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stories.test_ci import EXPORT, command
from tests.stories.test_manual import blocks
from tests.support import programs
from tests.support.kernels import filling
from tests.support.service import Service


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A program and a test that compile `matmul`, and a service that requires tokens."""
    kernels, data = tmp_path / "kernels.py", tmp_path / "data"
    kernels.write_text(filling().replace("def kernel", "def matmul"))
    program = EXPORT.replace(".kernel)", ".matmul)").format(str(kernels))
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "test_train.py").write_text("def test_it():\n    import train\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CUKILN_DATA_DIR", str(data))
    monkeypatch.setenv("CUKILN_TOKEN", command("token", "create", "ops", "--role=admin").stdout)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    with Service(data, "--workers", "2", "--require-tokens") as service:
        monkeypatch.setenv("CUKILN_URL", service.url)
        service.http.headers["Authorization"] = f"Bearer {os.environ['CUKILN_TOKEN'].strip()}"
        yield service


def follow(page, number, blanks=None):
    """Gives all that the block printed."""
    script = blocks(programs.ROOT / "docs" / page, "sh")[number]
    for blank, filled in (blanks or {}).items():
        assert blank in script
        script = script.replace(blank, filled)
    ran = subprocess.run(
        ["bash", "-euc", script],
        env=programs.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
    return ran.stdout


def test_from_a_first_run_to_a_purge(project):
    assert "1 kernel: 1 compiled" in follow("programs.md", 0)
    ci = {"https://cukiln.example": project.url, "…": "$CUKILN_TOKEN", " -n 8": ""}
    assert "1 kernel: 1 local hit" in follow("ci.md", 0, ci)
    assert "hit rate 100.0%" in Path("summary.md").read_text()
    assert "matmul: first seen" in follow("operating.md", 0)
    with project.expect_runs(frontend=3, assembler=3):
        follow("prewarming.md", 0)

    said = follow("bundles.md", 0, {"4f1c…": "$(sha256sum < model.bundle | cut -c -64)"})
    assert hashlib.sha256(Path("model.bundle").read_bytes()).hexdigest() in said
    assert said.count("Imported") == 2

    assert "identical  4" in follow("operating.md", 1)
    [used] = project.http.get("/v1/requests", params={"job": "nightly"}).json()
    assembler = project.stats()["workers"][0]["toolchain"]["assembler"]
    follow("operating.md", 2, {"4f1c07d2a9b3": used["key"][:12], "9a3be207": assembler[:8]})
    assert project.http.get(f"/v1/entries/{used['key']}").status_code == 404
    assert len(project.stored_cubins()) == 3
    follow("operating.md", 3)
    assert project.stored_cubins() == project.sql("SELECT key FROM requests") == []

    assert re.search("NAME +read", follow("security.md", 1))
    assert "NAME" not in command("token", "list").stdout
