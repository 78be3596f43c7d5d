"""Many compiles at once. With no GPU, stand-ins take the place of launching and timing."""

import inspect
import threading
import weakref
from collections import Counter

import cuda.tile as ct
import pytest
from cuda.tile.tune import exhaustive_search

import cukiln
from tests.support.assemblers import wrapper
from tests.support.kernels import HEADER, array, export, launch_compile, signature
from tests.support.service import Service, wait_until

SIZED = (
    HEADER
    + """class Settings:
    VALUE = 0
def make():
    @ct.kernel
    def kernel(x, size: ct.Constant[int]):
        ct.store(x, (0,), ct.full((size,), Settings.VALUE, ct.float32))
    return kernel
"""
)


class Tensor:
    pass


@pytest.fixture
def timed(monkeypatch):
    """The cubin that was timed for each size."""
    cubins, loaded = {}, {}

    def launch(stream, grid, kernel, args, *_):
        if (kernel, args[1]) not in loaded:
            loaded[kernel, args[1]] = launch_compile(kernel, signature(array(), args[1]))[0]
        cubins[args[1]] = loaded[kernel, args[1]]
        return float(args[1])

    monkeypatch.setattr("cuda.tile._cext.launch", launch)
    monkeypatch.setattr("cuda.tile.tune._tune._benchmark", launch)
    return cubins


def sweep(module, sizes, calls):
    tensors = weakref.WeakSet()

    def counted(name, function):
        return lambda size: (calls.update([name]), function(size))[1]

    def factory(size):
        module.Settings.VALUE = size  # read by the kernel when it is compiled, not when it is made
        assert not tensors, "the arguments of an earlier config are still alive"
        return module.make()

    def arguments(size):
        tensors.add(tensor := Tensor())
        return tensor, size

    return exhaustive_search(
        sizes,
        0,
        counted("grid", lambda size: (1,)),
        counted("factory", factory),
        counted("args", arguments),
        counted("hints", lambda size: {"occupancy": 2}),
        quiet=True,
    )


@pytest.mark.parametrize("with_server", [True, False])
def test_a_sweep_gives_what_it_gives_without_cukiln(request, write, timed, with_server):
    module, sizes, stock_calls, calls = write(SIZED), [64, 3, 16, 32], Counter(), Counter()
    stock, stock_cubins = sweep(module, sizes, stock_calls), dict(timed)
    timed.clear()
    if with_server:
        request.getfixturevalue("online")
    cukiln.install()
    assert sweep(module, sizes, calls) == stock
    assert (stock.best.config, [failure[0] for failure in stock.failures]) == (16, [3])
    assert timed == stock_cubins
    assert calls == stock_calls + Counter(args=len(sizes))


def test_all_configs_are_on_the_server_before_the_first_is_done(
    tmp_path, write, timed, monkeypatch
):
    gate = tmp_path / "gate"
    assembler = wrapper(tmp_path / "tileiras", f"until [ -e '{gate}' ]; do sleep 0.3; done")
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", assembler)
    with Service(tmp_path / "data", "--workers", "4") as service:
        cukiln.install(service.url)
        sweeping = threading.Thread(target=sweep, args=(write(SIZED), [8, 16, 32, 64], Counter()))
        sweeping.start()
        try:
            wait_until(lambda: len(service.running("sleep")) == 4)
        finally:
            gate.touch()
            sweeping.join()
        assert len(timed) == 4
        assert (
            service.stats()["outcomes"]["compiled"]
            == sum(service.stats()["outcomes"].values())
            == 4
        )


def test_a_callback_that_raises_does_so_after_the_earlier_configs(online, write, timed):
    cukiln.install()
    with pytest.raises(ValueError, match="occupancy should be"):
        exhaustive_search(
            [16, 64],
            0,
            lambda _: (1,),
            write(SIZED).make(),
            lambda size: (None, size),
            lambda size: {"occupancy": size},
        )
    assert list(timed) == [16]
    with pytest.raises(ValueError, match="Search space is empty"):
        exhaustive_search([], 0, None, None, None)


def test_the_search_keeps_its_signature_and_is_given_back():
    before = inspect.signature(exhaustive_search), exhaustive_search.__code__
    cukiln.install()
    assert inspect.signature(ct.tune.exhaustive_search) == before[0]
    cukiln.uninstall()
    assert (inspect.signature(exhaustive_search), exhaustive_search.__code__) == before


@pytest.mark.parametrize("with_server", [True, False])
def test_compile_many_keeps_the_order_and_gives_each_item_its_error(
    request, new_client, write, with_server
):
    if with_server:
        request.getfixturevalue("online")
    kernel = write(SIZED).make()
    good = [
        (kernel, signature(array(), size), arch)
        for size in (8, 128)
        for arch in ("sm_80", "sm_100")
    ]
    bad = [(kernel, signature(array(), 3), "sm_90"), (None, signature(), "sm_90"), (kernel,)]
    results = new_client().compile_many([*good[:2], *bad, *good[2:]])
    assert [type(error) for error in results[2:5]] == [ct.TileTypeError, TypeError, TypeError]
    assert [result.cubin for result in results[:2] + results[5:]] == [
        export(kernel, chosen, gpu_code=arch) for _, chosen, arch in good
    ]
