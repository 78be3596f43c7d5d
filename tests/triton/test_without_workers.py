"""A farm that has never had a worker, and programs on machines that share nothing else."""

import os
import signal
import time
from collections import Counter

import pytest

from tests.support.service import Service, wait_until

# Each run of ptxas leaves a line. With HOLD, the first also says who it is, and waits.
PROGRAM = """
import sys, time

def note_ptxas(event, given):
    if event == "subprocess.Popen" and "-o" in given[1]:
        open(f"{folder}/runs", "a").write(f"{{warps}}\\n")
        if "HOLD" in os.environ:
            open(f"{folder}/holder", "w").write(str(os.getpid()))
            while not os.path.exists(f"{folder}/go on"):
                time.sleep(0.05)

sys.addaudithook(note_ptxas)
kernel = load({kernel!r})
for warps in (1, 2, 4):
    began_at = time.time()
    say(digest(build(kernel, num_warps=warps)), began_at, time.time())
"""


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("farm"), "--workers=0") as running:
        yield running


@pytest.fixture
def start(triton, tmp_path):
    code = PROGRAM.format(folder=tmp_path, kernel=triton.kernel())
    return lambda **given: triton.start(code, CUKILN_FRONTENDS="triton", **given)


def digests_of(ran):
    assert (ran.status, ran.warnings, ran.reasons) == (0, [], {}), ran.errors
    return tuple(digest for digest, *_ in ran.said)


def test_eight_machines_compile_each_kernel_once(start, tmp_path):
    runs = [finish() for finish in [start(CUKILN_STRICT=at % 2) for at in range(8)]]
    assert len({*map(digests_of, runs)}) == 1
    assert sorted((tmp_path / "runs").read_text().split()) == ["1", "2", "4"]
    assert sum((Counter(run.outcomes) for run in runs), Counter())["compiled"] == 3
    reader = start(CUKILN_UPLOAD=0, CUKILN_CACHE_DIR=tmp_path / "empty")()
    assert (reader.outcomes, digests_of(reader)) == ({"hit": 3}, digests_of(runs[0]))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_another_takes_over_from_a_holder(start, farm, tmp_path, how):
    finish_holder, named = start(HOLD=1), tmp_path / "holder"
    holder = int(wait_until(lambda: named.exists() and named.read_text()))
    others = [start(CUKILN_STRICT=0) for _ in range(7)]
    time.sleep(2)  # so that some are waiting already
    os.kill(holder, how)
    stopped_at = time.time()
    runs = [finish() for finish in others]
    assert len({*map(digests_of, runs)}) == 1
    assert sorted((tmp_path / "runs").read_text().split()) == ["1", "1", "2", "4"]
    for run in runs:
        _, began_at, ended_at = run.said[0]
        assert ended_at - max(began_at, stopped_at) < 15
    if how == signal.SIGSTOP:
        uploads = farm.stats()["uploads"]
        (tmp_path / "go on").touch()
        os.kill(holder, signal.SIGCONT)
        assert digests_of(finish_holder()) == digests_of(runs[0])
        assert farm.stats()["uploads"] == uploads
    else:
        finish_holder()
