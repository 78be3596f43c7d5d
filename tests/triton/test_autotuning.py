"""Triton's real autotuner and launcher, over a stand-in for the driver whose timings are known."""

import pytest

from tests.support.kernels import new_number
from tests.support.tuning import build_mock_gpu

OTHER_TIMINGS = {"GPU_PREFERS_WIDE": 1}
PROGRAM = """
use_mock_gpu(events := [])
configs = [triton.Config({"SIZE": 16 * warps}, warps) for warps in (4, 1, 2, 16, 8)]
if "HOOKED" in os.environ:
    configs[1].pre_hook = lambda _: events.append("hook")

def prune(configs, *_, **__):
    events.append("prune")
    return configs[:-1]

pruning = {"early_config_prune": prune}

@triton.autotune(configs, ["n"], pruning, reset_to_zero=["x"], restore_value=["x"])
@triton.jit
def kernel(x, n, SIZE: tl.constexpr):
    tl.static_assert(SIZE != 32)
    tl.store(x + tl.arange(0, SIZE), n + VALUE)

for _ in range(2):
    kernel[(1,)](Tensor(events), int(os.environ.get("N", 5)))
assert any(kernel.best_config is config for config in configs)
say(kernel.best_config.num_warps, events)
"""


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return build_mock_gpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def start(triton, gpu):
    code = PROGRAM.replace("VALUE", str(new_number()))
    return lambda *flags, **given: triton.start(
        code, *flags, **gpu | {"CUKILN_PATH_MAP": ""} | given
    )


def share(start, **given):
    ran = start("--share-tuning", **given)()
    assert ran.status == 0, ran.errors
    return *ran.summary["tuning"], *ran.said[0]


@pytest.mark.parametrize("hooks", [{}, {"HOOKED": 1}])
def test_a_sweep_does_what_stocks_does_and_compiles_in_parallel(start, hooks):
    theirs, ours = (
        start(CUKILN_FRONTENDS="cutile", **hooks)(),
        start(CUKILN_LOG_LEVEL="debug", **hooks)(),
    )
    assert ours.said == theirs.said != []
    assert ours.outcomes == {"compiled": 3}
    before_any_result = ours.errors.partition("the server says")[0]
    assert before_any_result.count("not in the local cache") == 3 - len(hooks)
    assert "which --share-tuning would save" in ours.errors


def test_a_new_machine_compiles_and_launches_only_the_recorded_winner(start):
    assert share(start)[:2] == ("recorded", 1)
    second = start("--share-tuning", **OTHER_TIMINGS)()
    assert (second.said, second.outcomes) == ([[1, ["prune", "zero", 1, 1]]], {"hit": 1})
    for change in ({"N": 6}, {"GPU_NAME": "Another"}, {"CUKILN_TUNING": "refresh"}):
        assert share(start, **change, **OTHER_TIMINGS)[:2] == ("recorded", 16)


@pytest.mark.parametrize("hooks", [{}, {"HOOKED": 1}])
def test_a_winner_that_cannot_run_here_is_a_miss(start, hooks):
    assert share(start, **hooks)[:2] == ("recorded", 1)
    assert share(start, GPU_REFUSES=1, **hooks)[:2] == ("recorded", 4)
    assert share(start, **hooks)[:2] == ("shared", 4)


def test_ranks_that_measure_differently_pick_the_same_config(start):
    ranks = [start("--share-tuning", **timings) for timings in ({}, OTHER_TIMINGS) * 2]
    runs = [finish() for finish in ranks]
    assert len({run.said[0][0] for run in runs}) == 1
    assert sum("recorded" in run.summary["tuning"] for run in runs) > 1
