"""torch.compile and Helion with a real GPU, and stock as the oracle."""

import importlib.util
import sys

import pytest

from cukiln_compilers.inductor import InductorReason as Why
from tests.support.torch_programs import Programs

# Small integers, so that every config gives exactly the same sums.
TRAINING = """
weight = torch.randint(-2, 3, (32, 32), device="cuda").half().requires_grad_()
mode = os.environ["MODE"]
loss_of = torch.compile(lambda x: (x @ weight).float().relu().sum(), mode=mode)
for rows in (32, 32, 32, *(() if "max-autotune" in mode else (48, 80))):
    torch.compiler.cudagraph_mark_step_begin()
    weight.grad = None
    (loss := loss_of(torch.randint(-2, 3, (rows, 32), device="cuda").half())).backward()
    say(loss, weight.grad.float().abs().sum())
"""
OWN_KERNEL = """
import triton, triton.language as tl
SCALE = tl.constexpr(N)

@triton.jit
def scale(x, out):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) * SCALE)

def call(x):
    scale[(1,)](x, out := torch.empty_like(x))
    return out.abs()
say_first(call, X.cuda())
"""
HELION = """
import helion, helion.language as hl

@helion.kernel(autotune_effort="quick", autotune_max_generations=1)
def double(x):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] * 2
    return out

if __name__ == "__main__":  # Helion times its configs in a process that imports this file
    x = torch.ones(1 << 16, device="cuda")
    say(double(x).sum(), double.bind((x,))._config.to_json())
"""


@pytest.fixture
def torch(service, tmp_path, new_cache):
    if not importlib.util.find_spec("torch"):
        pytest.skip("this GPU machine has no torch")
    return Programs([sys.executable], {}, tmp_path, new_cache, service.url)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_a_new_machine_trains_as_stock_does_and_neither_compiles_nor_tunes(torch, mode):
    program = TRAINING + "say(counters['inductor']['cudagraph_skips'], has_cuda_graphs())"
    stock = torch.stock(program, MODE=mode)
    assert stock[-1] == [0, mode != "default"]
    assert torch.run(program, MODE=mode).said == stock
    again = torch.run(program + "\nsay(compiles())", MODE=mode)
    # Any timing would end in a tuning result that is not a hit.
    assert (again.said, [*again.outcomes]) == ([*stock, 0], ["hit"])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_new_machine_may_retain_a_graph_that_the_first_did_not(torch, mode):
    program = """
        x, weight = torch.ones(8, 8).cuda().requires_grad_(), torch.ones(8, 8).cuda()
        loss_of = torch.compile(lambda x: (x @ weight).square().sum(), mode=os.environ["MODE"])
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            loss = loss_of(x)
            for _ in range(N - 1):
                say(torch.autograd.grad(loss, x, retain_graph=N == 3)[0].sum())
    """
    torch.run(program, MODE=mode)
    second = torch.run(program, MODE=mode, N=3)
    assert (second.said, [*second.outcomes]) == (torch.stock(program, MODE=mode, N=3), ["hit"])


def test_a_graph_that_is_not_shared_still_has_its_kernels_and_its_tuning(torch):
    program = "config.post_grad_custom_post_pass = lambda graph: None" + TRAINING + "say(timings())"
    first, second = (torch.run(program, MODE="max-autotune-no-cudagraphs") for _ in range(2))
    assert first.said[:-1] == second.said[:-1] and first.said[-1] > second.said[-1] == 0
    assert "compiled" not in second.outcomes


def test_an_edit_to_what_the_programs_own_kernel_reads_is_obeyed(torch):
    first, edited, again = (torch.run(OWN_KERNEL + "say(compiles())", N=n) for n in (2, 3, 3))
    assert (first.said, edited.said, again.said) == ([2, 1], [3, 1], [3, 0])
    assert again.reasons == {Why.OWN_KERNEL: 1}


def test_a_bundle_is_whole_though_inductors_cache_was_warm(torch, tmp_path):
    program, warm = "say_first(torch.cos, X.cuda())", {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "warm"}
    stock = torch.stock(program, **warm)
    torch.run(program, ["--export", bundle := tmp_path / "bundle"], **warm)
    ran = torch.run(program, (), CUKILN_URL="off", CUKILN_BUNDLES=bundle)
    assert (ran.said, [*ran.outcomes]) == (stock, ["local_hit"])


def test_a_new_machine_takes_helions_result(torch):
    if not importlib.util.find_spec("helion"):
        pytest.skip("this GPU machine has no helion")
    first, second = (torch.run(HELION, ["--share-tuning"]) for _ in range(2))
    assert first.said == second.said and first.said[0][0] == 1 << 17
    assert "Autotuning complete" in first.errors and "Autotuning complete" not in second.errors
    assert [*second.outcomes] == ["hit"]
