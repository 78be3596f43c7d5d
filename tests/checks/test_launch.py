"""`cukiln.launch` with no GPU. tests/gpu has the same through cuda-tile's real launcher."""

from types import SimpleNamespace

import cuda.tile as ct
import pytest
from cuda.tile.compilation import ScalarConstraint

import cukiln
from cukiln_compilers.checks import search
from examples import EXAMPLES
from tests.support.checking import SIGNATURE, source
from tests.support.kernels import array, launch_compile, signature, stock


def tensor(*shape, dtype=ct.float32):
    return SimpleNamespace(shape=shape, dtype=dtype)


def arguments(A=(16, 32), n=2, dtype=ct.float32):
    return tensor(*A, dtype=dtype), tensor(16, 32), tensor(4, dtype=ct.int32), n, 0


@pytest.fixture
def launched(monkeypatch):
    """Stands in for the launcher, which needs a driver: compiles each specialization once."""
    cubins, loaded = [], {}

    def launch(stream, grid, kernel, args):
        chosen = signature(
            *(
                ScalarConstraint(ct.int32) if isinstance(a, int) else array(a.dtype, len(a.shape))
                for a in args
            )
        )
        if (kernel, repr(chosen)) not in loaded:
            loaded[kernel, repr(chosen)] = launch_compile(kernel, chosen)[0]
        cubins.append(loaded[kernel, repr(chosen)])

    monkeypatch.setattr(ct, "launch", launch)
    return cubins


def test_a_failed_check_raises_before_anything_runs(write, launched):
    kernel = write(source("touch(A, ct.bid(0), n)")).kernel
    cukiln.launch(0, (4,), kernel, arguments())
    for grid, args, message in [
        ((5,), arguments(), r"A, axis 0, in block \(4, 0, 0\): tile index 4 .* 16 holds 4 tiles"),
        ((4,), arguments(A=(12, 32)), "extent of 12 holds 3 tiles at a step of 4"),
        ((4,), arguments(n=-1), "kernel: A, axis 1: tile index -1 is out of range"),
    ]:
        with pytest.raises(cukiln.BoundsError, match=message):
            cukiln.launch(0, grid, kernel, args)
    cukiln.launch(0, (4,), kernel, arguments())
    assert launched == [stock(kernel, SIGNATURE)] * 2


def test_a_false_precondition_shows_its_numbers(write, launched):
    decorator = "@cukiln.checked(requires=lambda A, B: [A.shape[1] == B.shape[0] * 2])"
    kernel = write(source("pass", decorator)).kernel
    cukiln.launch(0, (1,), kernel, arguments())
    with pytest.raises(cukiln.BoundsError) as raised:
        cukiln.launch(0, (1,), kernel, arguments(A=(16, 31)))
    assert str(raised.value) == (
        "kernel: the precondition A.shape[1] == B.shape[0] * 2 is false: "
        "A.shape[1] is 31, B.shape[0] is 16"
    )


def test_each_specialization_is_held_to_its_own_plan(write, launched):
    """The same shapes and scalars, and a dtype that changes what must be checked."""
    kernel = write(source("touch(B, n * ct.static_eval(A.dtype.bitwidth) // 16, 0)")).kernel
    for _ in range(2):
        cukiln.launch(0, (1,), kernel, arguments(dtype=ct.float16))
        with pytest.raises(cukiln.BoundsError, match="tile index 4"):
            cukiln.launch(0, (1,), kernel, arguments(dtype=ct.float32))
    assert len(launched) == 2


def test_what_the_host_cannot_decide_is_checked_on_the_device(write, launched, monkeypatch):
    kernel = write(source("touch(A, ct.bid(0) * ct.bid(0) - ct.bid(0) * ct.bid(0), 0)")).kernel
    monkeypatch.setattr(search, "MAX_BOXES", 20)
    cukiln.launch(0, (2,), kernel, arguments())
    cukiln.launch(0, (1000,), kernel, arguments())
    assert [b"tile index out of range" in cubin for cubin in launched] == [False, True]


def test_a_launch_compiles_once_and_shares_its_twins_cubin(online, client, write, launched):
    kernel = write(source("touch(A, ct.bid(0), 3)")).kernel
    cukiln.install()
    ct.launch(0, (1,), kernel, arguments())
    with online.expect_runs(frontend=1, assembler=0):
        for rows in range(4, 40):
            cukiln.launch(0, (1,), kernel, arguments(A=(rows, 32)))
    assert len(set(launched)) == 1


@pytest.mark.parametrize("name", ["swizzled_matmul", "persistent_matmul"])
@pytest.mark.parametrize("tiles", [(1, 1), (13, 7), (64, 64), (1001, 999)])
def test_a_swizzle_is_decided_on_the_host_for_any_grid(name, tiles):
    from cukiln_compilers.checks.report import Findings
    from cukiln_compilers.checks.verifying import verify
    from cukiln_compilers.cutile.adapter.calls import KernelCall
    from cukiln_compilers.cutile.adapter.frontend import run_frontend

    call = KernelCall.of_kernel(EXAMPLES[name].kernel, EXAMPLES[name].signature(), None).checked()
    plan = Findings.from_json(run_frontend(call, cukiln.Debug(), "13.5").findings[0], {}).plan
    m, n = tiles[0] * 128 - 5, tiles[1] * 128
    grid = (tiles[0] * tiles[1] if name == "swizzled_matmul" else 132,)
    args = {"a": tensor(m, 4096), "b": tensor(4096, n), "out": tensor(m, n)}
    verify(name, plan, grid, args)
    with pytest.raises(cukiln.BoundsError, match=f"b, axis 1.*tile index {tiles[1] - 1} "):
        verify(name, plan, grid, args | {"b": tensor(4096, n - 128)})
