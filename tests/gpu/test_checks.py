"""Checked kernels on a real GPU. A failed assert ruins its context, so each has a process."""

import dataclasses

import numpy as np
import pytest

import cukiln
from examples import EXAMPLES
from examples.device import DeviceArray
from tests.support import programs
from tests.support.checking import source
from tests.support.kernels import filling, signature

HOISTED = "i = at(0)\nfor k in range(n):\n    touch(A, i + k, 0)"
LAUNCHING = """
import numpy as np
from examples.device import DeviceArray
kernel = load({path!r}).kernel
A, B = (DeviceArray(np.ones((16, 8), np.float32)) for _ in "AB")
{launcher}.launch(0, {grid}, kernel, (A, B, DeviceArray(np.int32([1, 9])), {n}, 0))
print(json.dumps(A.to_numpy()[::4, 0].tolist()))
"""
# A kernel, a valid grid and n with the rows that it leaves, and an invalid grid and n.
CASES = {
    "block id": ("touch(A, ct.bid(0), 0)", ((3,), 0), [0, 0, 0, 1], ((5,), 0)),
    "negative": ("touch(A, n, 0)", ((1,), 3), [1, 1, 1, 0], ((1,), -1)),
    "hoisted": (HOISTED, ((1,), 3), [1, 0, 0, 0], ((1,), 4)),
    "empty loop": ("for k in range(n):\n    touch(A, at(1), 0)", ((1,), 0), [1] * 4, ((1,), 1)),
    "conditional": ("if n > 0:\n    touch(A, 4, 0)", ((1,), 0), [1] * 4, ((1,), 1)),
    "loaded": ("touch(A, at(n), 0)", ((1,), 0), [1, 0, 1, 1], ((1,), 1)),
}


@pytest.mark.parametrize("launcher", ["cukiln", "ct"])
@pytest.mark.parametrize("case", CASES)
def test_a_valid_run_is_right_and_a_stray_one_is_stopped(online, write, case, launcher):
    body, valid, rows, invalid = CASES[case]
    path = write(source(body, "@cukiln.checked")).__file__
    codes = (
        LAUNCHING.format(path=path, launcher=launcher, grid=grid, n=n)
        for grid, n in (valid, invalid)
    )
    good, bad = (programs.start("cukiln.install()" + code) for code in codes)
    stopped = programs.finish(bad)
    assert programs.reports(good) == [rows]
    assert stopped.returncode != 0
    if launcher == "cukiln" and case in ("block id", "negative"):
        assert "BoundsError: kernel: A, axis 0" in stopped.stderr
    else:
        assert (
            "cuKiln: kernel: A, axis 0: tile index out of range" in stopped.stdout + stopped.stderr
        )


def test_an_unmodified_program_is_checked_by_a_variable(online, write):
    code = LAUNCHING.format(path=write(source(HOISTED)).__file__, launcher="ct", grid=(1,), n=4)
    ran = programs.finish(programs.start("cukiln.install()" + code, CUKILN_CHECKS=1))
    assert "cuKiln: kernel: A, axis 0" in ran.stdout + ran.stderr


def test_a_refused_launch_runs_nothing_and_spoils_nothing(write):
    kernel = write(source("touch(A, ct.bid(0), 0)")).kernel
    A, B = (DeviceArray(np.ones((16, 8), np.float32)) for _ in "AB")
    args = (A, B, DeviceArray(np.int32([0])), 0, 0)
    with pytest.raises(cukiln.BoundsError):
        cukiln.launch(0, (5,), kernel, args)
    assert A.to_numpy().all()
    cukiln.launch(0, (4,), kernel, args)
    assert not A.to_numpy().any()


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_checked_examples_are_right(online, name):
    cukiln.install()
    checked = dataclasses.replace(EXAMPLES[name], kernel=cukiln.checked(EXAMPLES[name].kernel))
    checked.launch(cukiln.launch)
    checked.launch()


def test_the_examples_are_right_with_every_check_forced(online):
    code = "cukiln.install()\nfrom examples import EXAMPLES\n"
    code += "print(len([example.launch() for example in EXAMPLES.values()]))"
    started = programs.start(code, CUKILN_CHECKS=1, CUTILE_FORCE_DEVICE_CHECKS=1)
    assert programs.reports(started) == [len(EXAMPLES)]


def test_explain_takes_the_arguments_of_a_launch(write):
    kernel, array = write(filling()).kernel, DeviceArray(np.ones(64, np.float32))
    report = cukiln.explain(kernel, (array,))
    assert report.axes and report.axes == cukiln.explain(kernel, signature()).axes
    with pytest.raises(TypeError):
        cukiln.explain(kernel, ())
