"""How a run's log becomes seconds and lines."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukiln._cli.run import _name_of
from cukiln._cli.summary.events import Events
from cukiln._cli.summary.formats import as_json, as_text
from cukiln._cli.summary.summary import Summary
from cukiln._settings import read_settings
from cukiln_core.replies import Failure

pytestmark = pytest.mark.quick


def compiled(at, waited, thread=1, **others):
    line = {"kind": "compile", "outcome": "compiled", "reason": None, "key": None, "cost": None}
    line |= {"kernel": "k", "route": "triton", "target": "", "mode": "", "toolchain": ""}
    return line | {"noun": "kernel", "at": at, "waited": waited, "thread": thread} | others


def hit(at, cost, thread=1, waited=0.5, **others):
    return compiled(at, waited, thread, outcome="hit", cost=cost, **others)


def python(at, pid):
    return {"kind": "python", "pid": pid, "at": at}


def torch_compile(at, until):
    span = {"id": str(at), "kernel": "", "route": "inductor", "pid": 1, "thread": 1}
    return span | {"kind": "span", "at": at}, span | {"kind": "span end", "at": until}


@pytest.fixture(scope="module")
def summarize(tmp_path_factory):
    log = tmp_path_factory.mktemp("summary") / "log"

    def make(*lines, status=0):
        log.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        (events := Events(log)).read()
        return Summary(events, read_settings(), 0, status)

    return make


def seconds_of(summary):
    return [(row.name, row.waited, row.saved) for row in summary.compilers]


@given(
    st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20), st.sampled_from(["cc", "nvrtc"])))
)
def test_the_rows_add_up_to_the_seconds_in_which_anything_compiled(summarize, waits):
    summary = summarize(*(compiled(at, waited, route=route) for at, waited, route in waits))
    busy = {second for at, waited, _ in waits for second in range(at, at + waited)}
    assert sum(row.waited for row in summary.compilers) == len(busy)


def test_a_kernels_wait_is_not_its_graphs_too(summarize):
    summary = summarize(*torch_compile(0, 10), compiled(2, 3, 2), compiled(3, 3, 3))
    assert seconds_of(summary) == [("torch.compile", 6, 0), ("Triton", 4, 0)]


def test_ranks_save_their_time_once_and_programs_in_turn_add_up(summarize):
    hits = [hit(10 + rank, 5.5, rank) for rank in range(1, 9)]
    assert summarize(*(python(0, rank) for rank in range(1, 9)), *hits).saved == 5
    assert summarize(*(python(9.75 + rank, rank) for rank in range(1, 9)), *hits).saved == 40


def test_a_parallel_build_saves_the_time_of_one_of_its_jobs_slots(summarize):
    calls = [hit(turn + slot / 10, 10.5, 4 * turn + slot) for turn in range(3) for slot in range(4)]
    assert summarize(*calls).saved == 30


def test_a_kernel_that_is_asked_for_again_saves_its_time_once(summarize):
    assert summarize(*(hit(at, 5.5, key="a") for at in range(9))).saved == 5
    assert summarize(compiled(0, 5, key="a"), hit(6, 5.5, 2, key="a")).saved == 0
    by_turns = [hit(at + rank / 4, 5.5, rank, key=f"{at}") for at in range(3) for rank in (0, 1)]
    assert summarize(*by_turns).saved == 15


def test_a_sweep_that_is_not_shared_costs_its_time_less_its_compiles(summarize):
    sweep = {"kind": "sweep", "id": "a", "outcome": "not_recorded", "reason": "a reason"}
    sweep |= {"seconds": 0, "skipped": 0, "at": 0, "waited": 10, "thread": 1}
    assert summarize(sweep, compiled(1, 3)).advice == [(7, "1 sweep not shared: a reason")]


def test_shared_graphs_would_not_save_the_kernels_that_are_shared_already(summarize):
    unsaved = (
        {"kind": "unsaved", "cause": cause, "seconds": seconds, "pid": 1}
        for cause, seconds in {"graphs": 9, "tracing": 1}.items()
    )
    summary = summarize(*torch_compile(0, 10), compiled(2, 7, 2), *unsaved)
    assert json.loads(as_json(summary))["unshared_seconds"] == 2


def test_an_upload_after_the_program_went_on_is_no_wait(summarize):
    assert summarize(*torch_compile(1, 9), compiled(0, 4, route="inductor")).waited == 4


def test_a_program_that_was_stopped_in_its_first_compile_is_told_so(summarize):
    [advice] = summarize(torch_compile(0, 1)[0], status=-2).advice
    assert "failed or was stopped" in advice.text


def test_a_graph_that_was_found_does_not_save_its_kernels_twice(summarize):
    graph = hit(1, 20.5, route="inductor", noun="graph")
    summary = summarize(*torch_compile(0, 2), graph, hit(1, 8.5, 2, route="cc"))
    assert (summary.saved, {row.saved for row in summary.compilers}) == (20, {8, 12})


def test_a_farm_that_is_slower_than_this_machine_saves_nothing(summarize):
    assert summarize(hit(0, 2.5), compiled(1, 9, cost=3)).saved == 0


def test_a_line_that_a_full_disk_has_cut_is_left_out(summarize):
    assert summarize("not an object", {"kind": "compile"}, hit(0, 1)).outcomes["hit"] == 1


def test_many_findings_fit_in_ten_lines_with_the_slowest_and_the_fatal_one(summarize):
    reasons = [compiled(100 * n, n, outcome="fallback", reason=f"reason {n}") for n in range(30)]
    failed = compiled(5000, 0.1, outcome="failed", error="NameError: x")
    jax = {"kind": "import", "package": "jax", "python": [3, 11]}
    lines = as_text(summary := summarize(*reasons, failed, jax, status=1)).splitlines()
    assert len(lines) == 10 and "k failed: NameError: x" in lines[2]
    assert lines[3:5] == [f"   {n}.0 s  1 left the fast path: reason {n}" for n in (29, 28)]
    assert "does not serve JAX" in lines[-2] and "and 25 more" in lines[-1]
    assert len(json.loads(as_json(summary))["advice"]) == 31


def test_a_failure_lowers_the_hit_rate_unless_the_program_expected_it(summarize):
    lines = hit(0, 1), compiled(1, 1, outcome="failed", error="Error")
    assert [summarize(*lines, status=status).hit_rate for status in (0, 1)] == [1, 0.5]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python ed.py -m resnet50", "python ed.py"),
        ("./ed.py -m resnet50", "ed.py"),
        ("train -m resnet50", "train"),
        ("python -c code -m secret", "python"),
        ("/bin/python3.12 -u -m pytest x.py", "python3.12 -m pytest"),
        ("pytest -m slow tests/x.py", "pytest x.py"),
        ("torchrun --nproc-per-node 8 -m shop.train", "torchrun -m shop.train"),
        ("python train -m secret", "python"),
        ("python3 -u app.pyz -m secret", "python3"),
        ("uv run train -m secret", "uv"),
        ("uv run python -X dev -m shop", "uv -m shop"),
        ("python -uc code -m secret", "python"),
        ("python -um shop.train --config secret.py", "python -m shop.train"),
        ("torchrun --rdzv-backend c10d --nnodes 2 train.py", "torchrun train.py"),
        ("env A=1 python -m shop", "env -m shop"),
    ],
)
def test_a_run_is_named_by_its_script_or_module(command, name):
    assert _name_of(command.split()) == name


@pytest.mark.parametrize(
    ("log", "headline"),
    [
        ("x.cu(1): warning #177-D: `error` unused\n\nx.cu(2): error: no y", "x.cu(2): error: no y"),
        ("k.py:3: UserWarning: an error is near\nTileTypeError: no", "TileTypeError: no"),
        (
            "CompilationError: at 2:4:\n  y = x\nNameError('x')",
            "CompilationError: at 2:4: NameError('x')",
        ),
        ("AssertionFailure: at 2:4:\n  tl.static_assert(x)\n  ^", "AssertionFailure: at 2:4:"),
        ("killed\nafter 9 s", "killed"),
    ],
)
def test_a_failures_headline_is_its_error_and_no_warning(log, headline):
    assert Failure("frontend", log).headline == headline
