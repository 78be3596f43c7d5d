"""Triton's launches, and shared tuning for both tuners, with a real GPU and stock as the oracle."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.support import programs
from tests.support.kernels import new_number
from tests.support.service import CUKILN

TRITON = """
import hashlib, json, os, torch, triton, triton.language as tl

shapes = [(32, 32, 32, 2), (64, 64, 32, 3), (128, 64, 64, 3), (128, 128, 256, 5), (16, 16, 16, 2)]
configs = [triton.Config({"M": m, "N": n, "K": k}, 4, stages) for m, n, k, stages in shapes]
timers = {
    "stock": None,
    "quick": lambda call, quantiles: triton.testing.do_bench(call, 5, 10, quantiles=quantiles),
    "stub": lambda call, quantiles: [1.0, 1.0, 1.0],
}

@triton.autotune(
    configs, ["size"], restore_value=["out"], do_bench=timers[os.environ.get("TIMER", "stock")]
)
@triton.heuristics({"EVEN": lambda given: given["size"] % given["K"] == 0})
@triton.jit
def matmul(a, b, out, size, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(EVEN and M > 16)
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.load(out + rows * size + columns) + VALUE % 7
    for k in range(0, size, K):
        left = tl.load(a + rows * size + k + tl.arange(0, K)[None, :])
        right = tl.load(b + (k + tl.arange(0, K)[:, None]) * size + columns)
        total = tl.dot(left, right, total)
    tl.store(out + rows * size + columns, total)

torch.manual_seed(0)
# Small integers, so that every config gives exactly the same sums.
a, b = (torch.randint(-3, 4, (512, 512), device="cuda").half() for _ in range(2))
out = torch.ones(512, 512, device="cuda")
matmul[lambda given: (512 // given["M"], 512 // given["N"])](a, b, out, 512)
assert torch.equal(out, a.float() @ b.float() + 1 + VALUE % 7)
failed = [each.kwargs for each, times in matmul.configs_timings.items() if times[0] > 1e9]
print(json.dumps({"best": matmul.best_config.kwargs, "failed": failed}))
"""
CUTILE = """
import json, torch, cuda.tile as ct

@ct.kernel
def add(x, out, size: ct.Constant[int]):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (size,)) + VALUE % 7)

x, stream = torch.arange(1 << 20, device="cuda", dtype=torch.float32), torch.cuda.Stream()
out = torch.zeros_like(x)
torch.cuda.synchronize()
grid = lambda size: (ct.cdiv(len(x), size),)
result = ct.tune.exhaustive_search(
    [16, 3, 256, 1024], stream, grid, add, lambda size: (x, out, size), quiet=True
)
stream.synchronize()
out.zero_()
ct.launch(torch.cuda.current_stream(), grid(best := result.best.config), add, (x, out, best))
assert torch.equal(out, x + VALUE % 7)
print(json.dumps({"best": best, "failed": [[x, y.__name__] for x, y, _ in result.failures]}))
"""


@pytest.fixture
def run(online, tmp_path, tmp_path_factory, new_cache):
    """Runs a program on a new machine. Gives what it printed, and the summary unless in stock."""
    for package in ("torch", "triton"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"this GPU machine has no {package}")
    value, summary = str(new_number()), tmp_path / "summary.json"

    def run(source, *flags, stock=False, **variables):
        if not (program := tmp_path / "program.py").exists():  # its time is in Triton's cubins
            program.write_text(source.replace("VALUE", value))
        caches = {"CUKILN_CACHE_DIR": new_cache(), "TRITON_CACHE_DIR": tmp_path_factory.mktemp("t")}
        hook = [] if stock else [*CUKILN, "run", "--json", summary, *flags, "--"]
        environment = programs.environment(CUKILN_FRONTENDS="cutile,triton", **caches | variables)
        printed = subprocess.check_output([*hook, sys.executable, program], env=environment)
        return json.loads(printed), None if stock else json.loads(summary.read_text())

    return run


def test_tritons_launches_are_right_and_a_new_machine_compiles_nothing(run):
    stock, _ = run(TRITON, stock=True)
    assert len(stock["failed"]) == 2  # by an assertion, and for lack of shared memory
    for outcome in ("compiled", "hit"):
        ours, summary = run(TRITON)
        assert ours["failed"] == stock["failed"]
        assert {name: n for name, n in summary["outcomes"].items() if n} == {outcome: 4}


@pytest.mark.parametrize(
    ("source", "variables"),
    [(TRITON, {}), (TRITON, {"TIMER": "quick"}), (CUTILE, {})],
    ids=["triton", "triton with its own do_bench", "cutile"],
)
def test_a_new_machine_takes_the_record_and_loads_only_the_winner(run, source, variables):
    stock, _ = run(source, stock=True, **variables)
    first, recording = run(source, "--share-tuning", **variables)
    second, sharing = run(source, "--share-tuning", **variables)
    assert ([*recording["tuning"]], [*sharing["tuning"]]) == (["recorded"], ["shared"])
    assert second == first
    assert first["failed"] == stock["failed"] != []
    # Triton's first config is fetched to find the record, so if that wins it is a local hit.
    requests = 2 if source is CUTILE else 1  # that program launches its winner once more
    assert (sum(sharing["outcomes"].values()), sharing["hit_rate"]) == (requests, 1)


def test_a_stub_for_tritons_timer_makes_no_record(run):
    _, summary = run(TRITON, "--share-tuning", TIMER="stub")
    assert summary["tuning_reasons"] == {"the program has its own timer": 1}
