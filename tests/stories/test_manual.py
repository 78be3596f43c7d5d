"""The README and docs/ say what is so. The tests of the guide, recipes and wheel follow them."""

import argparse
import re
import shlex
import tomllib
from pathlib import Path

import cuda.tile as ct
import pytest

import cukiln
from cukiln._cli.main import build_parser
from cukiln_compilers.all_compilers import REASONS
from cukiln_compilers.triton import TritonSweepReason
from cukiln_core.tuning import SweepReason
from tests.frozen import surface
from tests.support import kernels
from tests.support.programs import ROOT

pytestmark = pytest.mark.quick

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_every_command_in_the_manual_is_understood():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    found = [
        re.search(r"(?:^| server )(?:cukiln|python3 kiln\.py) (?!test|lint)(.*)", x) for x in lines
    ]
    commands = [shlex.split(each[1], comments=True) for each in found if each]
    assert len(commands) > 25
    for words in commands:
        assert build_parser().parse_args(words).execute


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, client, cold, tmp_path, monkeypatch):
    given = {
        "cukiln": cukiln,
        "ct": ct,
        "client": client,
        "kernel": (kernel := cold()),
        "signature": kernels.signature(),
        "bytecode": kernels.bytecode(kernel),
        "stream": 0,
        "grid": (1,),
        "A": None,
        "B": None,
        "C": None,
        "source": '#include "config.h"\ntemplate <int> __global__ void scale(int *x) {*x = TILE;}',
    }
    launched = []
    monkeypatch.setattr(cukiln, "launch", lambda *arguments: launched.append(arguments))  # no GPU
    if page.name == "checks.md":
        given["signature"] = kernels.signature(*[kernels.array(ndim=2)] * 3)
    for number, block in enumerate(blocks(page, "python")):
        (file := tmp_path / f"block{number}.py").write_text(block)
        exec(compile(block, file, "exec"), names := dict(given))
        assert not any(isinstance(result, Exception) for result in names.get("results", ()))
    assert len(launched) == (page.name == "checks.md")


@each_page
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text := page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for path in re.findall(
        r"`((?:client|compilers|core|server|store|worker|tests|benchmarks)/[\w./-]+)`", text
    ):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(\S+\.md)\)", PAGES[0].read_text())
    assert set(listed) == {Path(page).name for page in PAGES[1:]}


def test_all_that_is_public_is_in_the_manual():
    words = {
        line.split()[-1] for line in surface.lines() if line.startswith(("command", "variable"))
    }
    flags = {word for word in words if word.startswith("--")} - {"--help"}
    of_flags = {"CUKILN_" + flag[2:].upper().replace("-", "_") for flag in flags}
    variables = {word for word in words if word.startswith(("CUKILN_", "CUTILE_"))} - of_flags
    reasons = {f"`{reason}`" for reason in (*REASONS, *SweepReason, *TritonSweepReason)}
    wanted = {*flags, *variables, *cukiln.__all__, *reasons}
    assert {word for word in wanted if word not in MANUAL} == set()


def test_every_command_and_argument_has_help():
    parsers = [build_parser()]
    for parser in parsers:
        assert parser.description and parser.format_help(), parser.prog
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
            else:
                assert action.help and not action.help.startswith("default"), action.dest
    assert len(parsers) > 15


def test_the_help_and_the_package_describe_the_product_as_the_readme_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = "cuTile", "Triton", "torch.compile", "Helion", "NVRTC", "nvcc", "gcc", "clang"
    readme = PAGES[0].read_text()
    for text in (readme, project["description"], build_parser().description, cukiln.__doc__):
        assert "compile server with a shared cache for GPU kernels" in text
        assert [name for name in names if name not in text] == []
