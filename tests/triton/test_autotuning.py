"""Triton's real autotuner and launcher, over a stand-in for the driver whose timings are known."""

import time

import pytest

from cukiln_core.limits import SILENCE_SECONDS
from tests.support.kernels import new_number
from tests.support.network import Relay

OTHER_TIMINGS = {"GPU_PREFERS_WIDE": 1}
PROGRAM = """
import time, warnings

def launched(metadata, _):
    # With a place to meet, no rank ends its sweep before another has begun its own.
    if meeting := os.environ.get("MEETING"):
        open(f"{meeting}/{os.getpid()}", "w").close()
        deadline = time.monotonic() + 60
        while len(os.listdir(meeting)) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    return metadata.num_warps

warnings.simplefilter("always", ResourceWarning)
use_mock_gpu(events := [], launched)
configs = [triton.Config({"SIZE": 16 * warps}, warps) for warps in (4, 1, 2, 16, 8)]
if "HOOKED" in os.environ:
    configs[1].pre_hook = lambda _: events.append("hook")

def prune(configs, *_, **__):
    events.append("prune")
    return configs[:-1]

pruning = {"early_config_prune": prune}

@triton.autotune(configs, ["n"], pruning, reset_to_zero=["x"], restore_value=["x"])
@triton.jit
def kernel(x, n, LEAST: tl.constexpr, SIZE: tl.constexpr):
    tl.static_assert(SIZE != 32)
    tl.static_assert(SIZE >= LEAST)
    tl.store(x + tl.arange(0, SIZE), n + VALUE)

filters = [*warnings.filters]
for _ in range(2):
    kernel[(1,)](Tensor(events), int(os.environ.get("N", 5)), int(os.environ.get("LEAST", 0)))
assert warnings.filters[0] == filters[0]
assert any(kernel.best_config is config for config in configs)
say(kernel.best_config.num_warps, events)
"""


@pytest.fixture
def start(triton, gpu):
    code = PROGRAM.replace("VALUE", str(new_number()))
    return lambda *flags, **given: triton.start(code, *flags, **gpu | given)


def share(start, **given):
    ran = start("--share-tuning", **given)()
    assert ran.status == 0, ran.errors
    return *ran.summary["tuning"], *ran.said[0]


class Gate(list):
    """As a relay's requests, it holds compiles back until `expected` have come, and counts them."""

    def __init__(self, expected):
        self._expected, self._compiles, self.held = expected, [], None

    def append(self, request):
        if request.startswith(b"POST /v1/compile"):
            self._compiles.append(request)
            deadline = time.monotonic() + SILENCE_SECONDS - 2
            while len(self._compiles) < self._expected and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(0.5)  # for any that should not come
            self.held = self.held or len(self._compiles)


@pytest.mark.parametrize("hooks", [{}, {"HOOKED": 1}])
def test_a_sweep_does_what_stocks_does_and_compiles_in_parallel(start, farm, hooks):
    theirs = start(CUKILN_FRONTENDS="cutile", **hooks)()
    with Relay(farm.port) as relay:
        relay.requests = gate = Gate(3 - len(hooks))
        ours = start(CUKILN_URL=relay.url, **hooks)()
    assert ours.said == theirs.said != []
    assert ours.outcomes == {"compiled": 3}
    assert gate.held == 3 - len(hooks)
    assert "--share-tuning would save later runs the timing of 1 sweep" in ours.errors


def test_a_new_machine_compiles_and_launches_only_the_recorded_winner(start):
    assert share(start)[:2] == ("recorded", 1)
    second = start("--share-tuning", **OTHER_TIMINGS)()
    assert (second.said, second.outcomes) == ([[1, ["prune", "zero", 1, 1]]], {"hit": 1})
    for change in ({"N": 6}, {"GPU_NAME": "Another"}, {"CUKILN_TUNING": "refresh"}):
        assert share(start, **change, **OTHER_TIMINGS)[:2] == ("recorded", 16)


def test_a_winner_that_cannot_run_here_is_a_miss(start):
    assert share(start)[:2] == ("recorded", 1)
    assert share(start, GPU_REFUSES=1)[:2] == ("recorded", 4)
    assert share(start)[:2] == ("shared", 4)


def test_ranks_that_measure_differently_pick_the_same_config(start, tmp_path_factory):
    meeting = {"MEETING": tmp_path_factory.mktemp("meeting")}
    ranks = [start("--share-tuning", **meeting | timings) for timings in ({}, OTHER_TIMINGS) * 2]
    runs = [finish() for finish in ranks]
    assert len({run.said[0][0] for run in runs}) == 1
    assert sum("recorded" in run.summary["tuning"] for run in runs) > 1


def test_a_constexpr_that_the_tuner_ignores_is_in_the_key(start):
    assert share(start)[:2] == ("recorded", 1)
    assert share(start, LEAST=64)[:2] == ("recorded", 4)
    assert share(start)[:2] == ("shared", 1)


def test_refreshing_measures_again_whatever_tritons_own_cache_holds(start, tmp_path):
    cached = {"TRITON_CACHE_AUTOTUNING": 1, "TRITON_CACHE_DIR": tmp_path / "triton"}
    assert share(start, **cached)[:2] == ("recorded", 1)
    assert share(start, CUKILN_TUNING="refresh", **cached, **OTHER_TIMINGS)[:2] == ("recorded", 16)


def test_what_only_triton_can_compile_is_compiled_in_turn(triton, gpu):
    patch = """
import threading
from triton.backends.nvidia.compiler import CUDABackend

make_ptx, threads = CUDABackend.make_ptx, set()
CUDABackend.make_ptx = lambda *given: threads.add(threading.current_thread()) or make_ptx(*given)
"""
    code = f"{patch}{PROGRAM}assert threads == {{threading.main_thread()}}"
    ran = triton.start(code.replace("VALUE", str(new_number())), **gpu)()
    assert (ran.status, ran.outcomes) == (0, {"fallback": 3}), ran.errors


def test_the_interpreter_needs_no_gpu(triton):
    ran = triton.run(
        """
        configs = [triton.Config({"SIZE": size}) for size in (16, 32)]

        @triton.autotune(configs, [], do_bench=lambda call, quantiles: [1, 1, 1])
        @triton.jit
        def kernel(SIZE: tl.constexpr):
            pass

        kernel[(1,)]()
        say(kernel.best_config.kwargs)
        """,
        TRITON_INTERPRET=1,
        CUKILN_STRICT=1,
    )
    assert ran.said == [{"SIZE": 16}]
