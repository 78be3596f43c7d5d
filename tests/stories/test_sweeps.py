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
from tests.support.kernels import (
    HEADER,
    array,
    launch_compile,
    remapped_names,
    signature,
    stock,
)
from tests.support.network import Relay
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
    with remapped_names():
        expected, stock_cubins = sweep(module, sizes, stock_calls), dict(timed)
    timed.clear()
    if with_server:
        request.getfixturevalue("online")
    cukiln.install()
    assert sweep(module, sizes, calls) == expected
    assert (expected.best.config, [failure[0] for failure in expected.failures]) == (16, [3])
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


@pytest.mark.parametrize("failing", ["grid", "factory", "hints", "args"])
def test_an_error_that_comes_only_once_is_met_as_in_stock(online, write, timed, failing):
    module = write(SIZED)

    def search():
        calls, errors = [], [StopIteration("once")]

        def noted(name, function):
            def call(size):
                calls.append((name, size))
                if (name, size) == (failing, 32) and errors:
                    raise errors.pop()
                return function(size)

            return call

        try:
            found = exhaustive_search(
                [16, 32, 64],
                0,
                noted("grid", lambda _: (1,)),
                noted("factory", lambda _: module.make()),
                noted("args", lambda size: (None, size)),
                noted("hints", lambda _: {}),
                quiet=True,
            )
        except StopIteration as error:
            found = repr(error)
        return found, [call for call in calls if call[0] != "args"], sorted(timed)

    expected = search()
    timed.clear()
    cukiln.install()
    assert search() == expected


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_wrapper_of_the_launchers_compile_sees_each_config(
    online, write, timed, monkeypatch, comes_first
):
    if not comes_first:
        cukiln.install()
    wrapped, seen = ct.kernel._compile, []
    with monkeypatch.context() as patch:
        patch.setattr(ct.kernel, "_compile", lambda *given: seen.append(1) or wrapped(*given))
        if comes_first:
            cukiln.install()
        sweep(write(SIZED), [16, 32], Counter())
        if comes_first:
            cukiln.uninstall()
    assert len(seen) == 2


def test_a_kernel_of_a_subclass_compiles_in_its_own_way(online, write, timed):
    class Refusing(ct.kernel):
        def replace_hints(self):
            return self

        def _compile(self, *_):
            raise LookupError("its own")

    kernel = Refusing(write(SIZED).make()._pyfunc)
    cukiln.install()
    with pytest.raises(ValueError, match="LookupError: its own"):
        exhaustive_search([16], 0, lambda _: (1,), kernel, lambda size: (None, size))


def test_a_compile_that_falls_back_late_has_the_values_of_its_own_turn(
    service, new_client, write, timed
):
    module, sizes = write(SIZED), [8, 16, 32]

    def items():
        for size in sizes:
            module.Settings.VALUE = size + 1000
            yield module.make(), signature(array(), size), "sm_90"

    expected = [stock(kernel, chosen, gpu_code=arch) for kernel, chosen, arch in items()]
    with remapped_names():
        sweep(module, sizes, Counter())
    stock_cubins = dict(timed)
    with Relay(service.port) as relay:
        relay.refused_path = b"/v1/compile"
        results = new_client(relay.url).compile_many(items())
        cukiln.install(relay.url)
        sweep(module, sizes, Counter())
    assert [(each.outcome, each.cubin) for each in results] == [("fallback", x) for x in expected]
    assert timed == stock_cubins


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
        stock(kernel, chosen, gpu_code=arch) for _, chosen, arch in good
    ]
