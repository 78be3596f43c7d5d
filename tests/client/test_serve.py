"""What serving a compile leaves behind, and what it takes from a race with the server."""

import gc
import weakref

import pytest
from cuda.tile.tune import exhaustive_search

import cukiln
from cukiln._faults import WaitBudget
from cukiln_compilers.cutile import rounding
from cukiln_compilers.cutile.adapter.calls import KernelCall
from cukiln_compilers.cutile.kernel_compile import KernelCompile
from tests.support.assemblers import wrapper
from tests.support.kernels import filling, launch_compile, new_number, signature, stock
from tests.support.service import wait_until


class Tensor:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.quick
@pytest.mark.parametrize("way", ["server", "variable", "script"])
def test_a_compile_keeps_none_of_its_callers_tensors(
    online, cold, tmp_path, monkeypatch, no_collector, way
):
    def step():
        tensor = Tensor()
        launch_compile(cold())
        return weakref.ref(tensor)

    cukiln.install()
    step()  # an import may leave cycles, but only once
    if way == "variable":
        monkeypatch.setenv("NVVM_IR_VER_CHK", "0")
    if way == "script":
        picking = wrapper(tmp_path / "tileiras", 'exec "$(echo $real)" "$@"')
        monkeypatch.setenv("CUTILE_TILEIRAS_PATH", picking)
        monkeypatch.delenv("CUKILN_STRICT")
    step()
    assert step()() is None


@pytest.mark.quick
def test_a_sweep_keeps_none_of_its_tensors(online, cold, monkeypatch, no_collector):
    def launch(stream, grid, kernel, *_):
        launch_compile(kernel)
        return 1.0

    def sweep():
        tensor = Tensor()
        exhaustive_search([1], 0, lambda _: (1,), cold(), lambda _: (tensor,), quiet=True)
        return weakref.ref(tensor)

    monkeypatch.setattr("cuda.tile._cext.launch", launch)
    monkeypatch.setattr("cuda.tile.tune._tune._benchmark", launch)
    assert sweep()() is None
    cukiln.install()
    sweep()
    assert sweep()() is None


@pytest.mark.quick
def test_a_client_that_is_dropped_hangs_up(online, cold, no_collector):
    for _ in range(2):  # an import may leave cycles, but only once
        client = cukiln.Client()
        assert client.compile(cold(), signature(), "sm_90").outcome == "compiled"
        boundary = weakref.ref(client._boundary)
        del client
    wait_until(lambda: boundary() is None, 2)


@pytest.fixture
def late_client(online, new_client, cold, monkeypatch):
    """Gets each of the server's answers just after its wait for that has ended."""
    client = new_client(CUKILN_STRICT=0, CUKILN_PREFETCH=0)
    client.compile(cold(), signature(), "sm_90")
    monkeypatch.setattr(WaitBudget, "wait", lambda _, wait_up_to: not wait_up_to(60))
    return client


@pytest.mark.quick
def test_a_worker_that_rounds_differently_cannot_win_a_race(late_client, write, monkeypatch):
    kernel = write(filling("X**0.3", f"X = {new_number()}.5")).kernel
    monkeypatch.setattr(rounding, "rounds_alike", lambda _: False)
    result = late_client.compile(kernel, signature(), "sm_90")
    assert (result.outcome, result.cubin) == ("fallback", stock(kernel))


@pytest.mark.quick
def test_the_frontend_warns_once_if_the_server_wins_a_race(late_client, cold):
    kernel = cold().replace_hints(num_worker_warps=4)
    call = KernelCall.of_kernel(kernel, signature(), "sm_90")._replace(bytecode_version="13.2")
    with pytest.warns(UserWarning, match="is ignored") as said:
        _, served = KernelCompile(late_client._boundary, call, cukiln.CompileOptions()).finish()
    assert (served.outcome, len(said)) == ("compiled", 1)
