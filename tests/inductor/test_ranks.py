"""The ranks of a job share their compiles, and never wait for each other in a circle."""

import pytest

from cukiln_compilers.inductor import InductorReason as Why

JOIN = """
import datetime, torch.distributed as ranks
RANK, limit = int(os.environ["RANK"]), datetime.timedelta(seconds=100)
ranks.init_process_group("gloo", f"file://{os.environ['MEETING']}", limit, 2, RANK)
"""
DATA_PARALLEL = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
ranks.barrier()
torch.compile(lambda x: model(x).sin().sum())(X * RANK).backward()
say(model.module.weight.grad, compiles())
"""
WITH_A_COLLECTIVE = """
from torch.distributed._functional_collectives import all_reduce
x = X * (RANK + 1)
say(torch.compile(lambda x: all_reduce(x * 2, "sum", ranks.group.WORLD) + 1)(x), compiles())
"""


@pytest.fixture
def job(torch, tmp_path_factory):
    def run(program, **variables):
        variables |= {
            "MEETING": tmp_path_factory.mktemp("job") / "file",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        started = [torch.start(JOIN + program, RANK=rank, **variables) for rank in range(2)]
        ended = [each.finish() for each in started]
        assert [each.status for each in ended] == [0, 0], "".join(each.errors for each in ended)
        return ended

    return run


def test_ranks_compile_each_graph_once_between_them(job):
    [[gradient, first]], [[other, second]] = (each.said for each in job(DATA_PARALLEL))
    assert gradient == other and first + second == 2
    assert [each.said for each in job(DATA_PARALLEL)] == [[[gradient, 0]]] * 2


def test_a_graph_with_a_collective_is_shared_with_the_same_rank_of_a_later_job(job):
    for compiles in (1, 0):
        assert [each.said for each in job(WITH_A_COLLECTIVE)] == [[[[7] * 4, compiles]]] * 2


def test_ranks_that_agree_on_a_partition_while_they_compile_share_no_graph(job):
    program = "torch._functorch.config._sync_decision_cross_ranks = True" + DATA_PARALLEL
    for rank in job(program):
        assert rank.said[0][1] == 2 and [*rank.reasons] == [Why.RANKS_COMMUNICATE]


def test_a_rank_stops_waiting_for_one_that_needs_it_to_finish_a_compile(job):
    program = """
def meet(frame, *_):
    if frame.f_code.co_name == "fx_codegen_and_compile":
        sys.settrace(None)
        ranks.barrier()
sys.settrace(meet)
say_first(lambda x: x * 2)
"""
    assert [each.said for each in job(program, CUKILN_WAIT_SECONDS=1)] == [[2], [2]]


@pytest.mark.parametrize("flags", [(), ["--share-graphs"]])
def test_every_device_has_the_same_kernel(torch, flags):
    program = """
        kernel = load_kernel(N, "'autotune_pointwise': False")
        kernel.precompile(warm_cache_only=True)
        say(Path(kernel.compile_results[0].kernel.cubin_path).read_bytes().hex())
    """
    runs = [torch.run(program, flags, N=n) for n in (3, 0)]
    assert [each.outcomes for each in runs] == [{"compiled": 1}, {"hit": 1}]
    assert runs[0].said == runs[1].said
