"""That the benchmarks run and judge rightly. No test judges a speed."""

import subprocess
import sys

import pytest

from benchmarks.figures import Figure, Target
from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("target", "cells"),
    [
        (Target("less", least=10), "10x less | ≥ 10x less"),
        (Target("less", least=11), "10x less, **missed** | ≥ 11x less"),
        (Target("times", most=0.09), "0.1x, **missed** | ≤ 0.09x"),
        (Target("more", most=60), "-2,250 ms more | ≤ 60 ms more"),
        (Target("alone", most=200), "250 ms, **missed** | ≤ 200 ms"),
    ],
)
def test_a_row_has_medians_ranges_and_a_verdict(target, cells):
    figure = Figure("Work", "ms", target, [0.1, 0.25, 0.9], [2.5])
    assert figure.row() == f"| Work | 250 ms (100 to 900) | 2,500 ms | {cells} |"
    assert figure.is_met == ("missed" not in cells)


def test_the_command_runs():
    command = [sys.executable, "-m", "benchmarks", "drop-in", "--rounds", "1"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.stdout.count("| Drop-in hit") == 2, ran.stderr
    assert ran.returncode == ("missed" in ran.stdout)
