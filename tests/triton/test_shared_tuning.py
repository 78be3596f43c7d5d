"""Which of Triton's sweeps may make a record or take one, over a stand-in for the driver."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import releases
from tests.support.kernels import new_number

OTHER_TIMINGS = {"GPU_PREFERS_WIDE": 1}
PROGRAM = """
from triton.runtime.autotuner import Autotuner

use_mock_gpu(launches := [])
settings = types.ModuleType("settings")
settings.SCALE, settings.LAST, given, grid, sizes = 1, 0, {}, (1,), [5]
configs = [triton.Config({"step": 3, "LAST": warps == 8}, warps) for warps in (4, 1, 8)]
tuned = lambda: triton.autotune(configs, ["n"], **given)(kernel)
launch = lambda tuner, n: tuner[grid](Tensor([]), n)
stock_timer = lambda: triton.runtime.driver.active.get_benchmarker()

@triton.jit
def kernel(x, n, step, LAST: tl.constexpr):
    tl.device_assert(n > 0)
    tl.store(x, n * settings.SCALE + VALUE)
    if LAST:
        tl.store(x, settings.LAST + step)

exec(os.environ.get("BEFORE", ""))
tuner = tuned()
for n in sizes:
    launch(tuner, n)
say(tuner.best_config.num_warps)
"""


@pytest.fixture
def start(triton, gpu):
    code = PROGRAM.replace("VALUE", str(new_number()))
    return lambda **given: triton.start(code, "--share-tuning", **gpu | given)


@pytest.fixture
def share(start):
    def run(**given):
        ran = start(**given)()
        assert ran.status == 0, ran.errors
        return *ran.tuning, *ran.tuning_reasons, *ran.said

    return run


def test_a_record_answers_only_the_code_and_the_timer_that_made_it(share, tmp_path):
    ptxas = shutil.copy(releases.triton() / "triton/backends/nvidia/bin/ptxas-blackwell", tmp_path)
    for change in (
        {"TRITON_DEBUG": 1},
        {"PTXAS_OPTIONS": "-O0"},
        {"DISABLE_PTXAS_OPT": 1},
        {"TRITON_PTXAS_PATH": ptxas, "TRITON_PTXAS_BLACKWELL_PATH": ptxas},
        {"BEFORE": "settings.SCALE = 2"},
        {"BEFORE": "settings.LAST = 2"},
        {"BEFORE": "configs[1].kwargs['step'] = 5"},
    ):
        assert share(**change, **OTHER_TIMINGS) == ("recorded", 8), change
    assert share() == ("recorded", 1)
    assert share(**OTHER_TIMINGS) == ("shared", 1)


def test_a_sweep_that_is_not_shared_has_a_reason_and_leaves_no_record(share, tmp_path):
    failing = tmp_path / "ptxas"
    failing.write_text(
        '#!/bin/sh\ncase "$*" in *.ptx*) mkdir "$ONCE" 2>&- && kill -9 $$;; esac\n'
        f'exec {releases.triton()}/triton/backends/nvidia/bin/ptxas "$@"\n'
    )
    failing.chmod(0o755)
    own_ptxas = {"TRITON_PTXAS_PATH": failing, "TRITON_PTXAS_BLACKWELL_PATH": failing}
    for reason, before, variables in (
        ("the program has its own timer", "given['do_bench'] = lambda *_, **__: [1, 1, 1]", {}),
        ("it launches nothing", "grid = lambda given: (given['n'] // 8,)", {}),
        (
            "it launches nothing",
            "launch = lambda tuner, n: tuner.run(Tensor([]), n, grid=grid, warmup=True)",
            {},
        ),
        ("a hook runs around each launch", "configs[1].pre_hook = lambda _: None", {}),
        (
            "the tuner is not the stock one",
            "class Own(Autotuner): _bench = lambda *a, **k: Autotuner._bench(*a, **k)\n"
            "tuned = lambda: Own(kernel, kernel.arg_names, configs, ['n'], None, None)",
            {},
        ),
        (
            "a hook runs around each launch",
            "plain = tuned(); plain.post_hook = lambda *_, **__: 0; tuned = lambda: plain",
            {},
        ),
        ("a debugger or a profiler changes the timings", "", {"CUDA_LAUNCH_BLOCKING": 1}),
        ("a config failed in a way that may not recur", "", own_ptxas | {"ONCE": tmp_path / "1"}),
    ):
        assert share(BEFORE=before, **variables, **OTHER_TIMINGS)[:2] == ("not_recorded", reason)
    assert share() == share(ONCE=tmp_path / "1", **own_ptxas) == ("recorded", 1)


def test_the_timings_of_a_stale_kernel_make_no_record(share):
    """A process keeps a kernel that it has compiled, whatever changes afterwards."""
    early = "kernel.warmup(Tensor([]), 5, grid=grid, **configs[2].all_kwargs())"
    stale = share(BEFORE=f"{early}; settings.LAST = 2")
    assert stale[:2] == ("not_recorded", "other code was timed")


def test_a_new_machine_takes_a_record_without_running_the_frontend(share):
    assert share() == ("recorded", 1)
    refusing = (
        "import sys; frontend = triton.compiler.code_generator.ast_to_ttir.__code__\n"
        "sys.setprofile(lambda frame, *_: frame.f_code is frontend and os._exit(9))"
    )
    assert share(BEFORE=refusing, **OTHER_TIMINGS) == ("shared", 1)


def test_a_rank_that_takes_a_record_still_meets_the_others_collectives(start, share, tmp_path):
    together = """
from multiprocessing.connection import Client, Listener
from tests.support.service import wait_until
address, sizes = os.environ["ADDRESS"], json.loads(os.environ["SIZES"])
if sizes == [5]:
    listener = Listener(f"{address}.bound")
    os.link(listener.address, address)  # the other rank may find it only once it listens
    peer = listener.accept()
else:
    peer = wait_until(lambda: os.path.exists(address)) and Client(address)

def slowest(call, quantiles):
    peer.send(ours := stock_timer()(call, quantiles=quantiles))
    return max(ours, peer.recv())

given["do_bench"] = slowest
"""
    for sizes, outcome in (((5, 7), "recorded"), ((5, 9), "shared")):
        given = {"BEFORE": together, "ADDRESS": tmp_path.parent / outcome, "GPU_REFUSES": 4}
        ranks = [finish() for finish in [start(SIZES=json.dumps([n]), **given) for n in sizes]]
        assert [(rank.tuning, rank.said) for rank in ranks] == [
            ({outcome: 1}, [1]),
            ({"recorded": 1}, [1]),
        ]


@pytest.mark.parametrize(
    "around",
    [
        "given['do_bench'] = lambda *a, **k: checked(stock_timer(), *a, **k)",
        "bench = Autotuner._bench; Autotuner._bench = lambda *a, **k: checked(bench, *a, **k)",
    ],
    ids=["do_bench", "_bench"],
)
def test_code_that_checks_what_was_timed_is_obeyed(share, around):
    checks = f"""
def checked(timer, *given, **named):
    launches.clear()
    times = timer(*given, **named)
    assert launches
    return [float("inf")] * 3 if launches[-1] == int(os.environ["WRONG"]) else times
{around}
"""
    assert share() == ("recorded", 1)
    assert share(BEFORE=checks, WRONG=1) == ("not_recorded", "the program has its own timer", 4)
    assert share(BEFORE=checks, WRONG=0) == ("recorded", 1)
    assert share(BEFORE=checks, WRONG=0, **OTHER_TIMINGS) == ("shared", 1)


def test_a_sweep_that_fails_keeps_no_tensor(triton, gpu):
    code = PROGRAM.replace("VALUE", str(new_number())).partition("exec(")[0]
    failing = """
import gc, weakref
configs[1].num_warps = 3
alive = weakref.ref(tensor := Tensor([]))
with contextlib.suppress(AssertionError):
    tuned()[grid](tensor, 5)
    raise SystemExit("it did not fail")
del tensor
gc.collect()
say(alive() is None)
"""
    assert triton.run(code + failing, **gpu).said == [True]


def test_a_winner_with_too_many_threads_is_a_miss_every_time(start, share):
    assert share(BEFORE="sizes = [5, 7]", **OTHER_TIMINGS) == ("recorded", 8)
    assert share(BEFORE="sizes = [5, 7]", GPU_MAX_THREADS=128, **OTHER_TIMINGS) == ("recorded", 4)


def test_a_pruner_that_yields_is_shared(share):
    yields = (
        "given['prune_configs_by'] = {'early_config_prune': lambda found, *_, **__: iter(found)}"
    )
    if releases.TRITON >= "3.8":  # which takes the length of what a pruner gives
        yields = yields.replace("iter(", "tuple(")
    assert share(BEFORE=yields) == ("recorded", 1)
    assert share(BEFORE=yields, **OTHER_TIMINGS) == ("shared", 1)


def test_a_records_timings_stay_out_of_tritons_own_cache(share, tmp_path):
    machine = {"TRITON_CACHE_AUTOTUNING": 1, "TRITON_CACHE_DIR": tmp_path / "triton"}

    def stored():
        return [*Path(machine["TRITON_CACHE_DIR"]).glob("*/*.autotune.json")]

    assert share(**OTHER_TIMINGS) == ("recorded", 8)
    assert (share(**machine), stored()) == (("shared", 8), [])
    assert share(CUKILN_FRONTENDS="cutile", **machine) == (1,)
    assert stored()
    assert share(**machine) == ("not_recorded", "Triton's own cache had the timings", 1)
