import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import cukiln
from cukiln import CompileOptions, Debug, Optimized
from tests.support import programs
from tests.support.kernels import bytecode, export, filling, signature, stock

pytestmark = pytest.mark.quick


def test_the_exported_names():
    assert dir(cukiln) == sorted(cukiln.__all__)
    assert all(getattr(cukiln, name) for name in cukiln.__all__)
    assert issubclass(cukiln.CacheError, cukiln.Error)
    assert issubclass(cukiln.ConfigurationError, cukiln.Error)


def test_a_miss_becomes_a_hit_and_then_a_local_hit(online, new_client, cold):
    kernel, elsewhere = cold(), new_client()
    with online.expect_runs(frontend=1, assembler=1):
        results = [
            c.compile(kernel, signature(), "sm_90") for c in (new_client(), elsewhere, elsewhere)
        ]
    assert [result.outcome for result in results] == ["compiled", "hit", "local_hit"]
    assert len({(r.key, r.cubin, r.symbol, r.mode, r.route) for r in results}) == 1
    assert (results[0].mode, results[0].route) == (Optimized(3, True), "source")


def test_ready_made_bytecode_shares_the_cubin_of_its_source(online, new_client, cold):
    kernel = cold()
    first = new_client().compile(kernel, signature(), "sm_90", CompileOptions().debug_info("none"))
    second = new_client().compile_tileir(bytearray(bytecode(kernel)), "sm_90")
    assert (second.outcome, second.route, second.mode) == ("hit", "bytecode", Optimized(3, False))
    assert (second.cubin, second.symbol) == (first.cubin, None)
    assert second.key != first.key


def test_ready_made_bytecode_takes_options(client, cold):
    kernel = cold()
    options = CompileOptions().debug_info("full")
    result = client.compile_tileir(bytecode(kernel, debug_info="full"), "sm_90", options)
    assert (result.mode, result.cubin) == (Debug(), export(kernel, debug_info="full"))


def test_the_kernels_own_level_is_the_default_and_shares_with_a_setter(client, cold):
    kernel = cold()
    own = client.compile(kernel.replace_hints(opt_level=1), signature(), "sm_90")
    by_setter = client.compile(kernel, signature(), "sm_90", CompileOptions().opt_level(1))
    assert (own.mode, own.key) == (Optimized(1, True), by_setter.key)
    assert own.cubin == stock(kernel.replace_hints(opt_level=1))


def test_one_client_serves_many_threads(client, cold):
    kernels = [cold() for _ in range(4)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda k: client.compile(k, signature(), "sm_90"), kernels * 4))
    assert [result.cubin for result in results] == [stock(kernel) for kernel in kernels] * 4


def test_one_client_serves_both_sides_of_a_fork(online, write):
    paths = [write(filling()).__file__ for _ in range(3)]
    code = f"""
        client = cukiln.Client()
        first, *others = [load(path).kernel for path in {paths}]
        client.compile(first, signature(), "sm_90")
        child = os.fork()
        kernel = others[bool(child)]
        cubins = {{client.compile(kernel, signature(), "sm_90").cubin for _ in range(3)}}
        same = cubins == {{stock(kernel)}}
        if not child:
            os._exit(not same)
        print(json.dumps([same, os.waitpid(child, 0)[1]]))
    """
    assert programs.reports(programs.start(code, CUKILN_CACHE_DIR="off")) == [[True, 0]]


def test_wrong_arguments_are_refused_before_any_request(new_client, cold, warnings_of):
    client, kernel = new_client(), cold()
    with pytest.raises(TypeError, match=r"@ct\.kernel"):
        client.compile(kernel._pyfunc, signature(), "sm_90")
    with pytest.raises(TypeError, match="KernelSignature"):
        client.compile(kernel, [], "sm_90")
    with pytest.raises(TypeError, match="CompileOptions"):
        client.compile(kernel, signature(), "sm_90", Debug())
    with pytest.raises(cukiln.ConfigurationError, match="look like 'sm_90'"):
        client.compile(kernel, signature(), "--help")
    with pytest.raises(cukiln.ConfigurationError, match="not Tile IR"):
        client.compile_tileir(b"\x7fELF", "sm_90")
    assert warnings_of() == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CUKILN_URL", "localhost:8470"),
        ("CUKILN_URL", "http://me:secret@host"),
        ("CUKILN_URL", "http://host:port"),
        ("CUKILN_STRICT", "maybe"),
        ("CUKILN_CACHE_SIZE", "2GB"),
        ("CUKILN_TOKEN", "secret\nHeader: x"),
        ("CUTILE_TILEIRAS_PATH", os.devnull),
    ],
)
def test_a_bad_variable_is_named(new_client, cold, name, value):
    with pytest.raises(cukiln.ConfigurationError, match=name) as raised:
        new_client(**{name: value}).compile(cold(), signature(), "sm_90")
    assert "secret" not in str(raised.value)


def test_with_no_gpu_and_no_arch_the_error_says_what_to_pass(write):
    code = programs.compiling(write(filling()).__file__).replace("'sm_90'", "None")
    ran = programs.finish(programs.start(code, CUDA_VISIBLE_DEVICES=""))
    assert "ConfigurationError: no GPU is here" in ran.stderr.splitlines()[-1]
