import dataclasses
import json
import os
import textwrap
from unittest import mock

import cuda.tile as ct
import pytest

import cukiln
from tests.support import programs
from tests.support.kernels import (
    array,
    bytecode,
    export,
    filling,
    launch_compile,
    remapped_names,
    signature,
    stock,
)


@pytest.mark.quick
def test_a_launch_and_its_new_hints_are_served(online, cold):
    kernel = cold()
    with remapped_names():
        expected = [launch_compile(kernel), launch_compile(kernel.replace_hints(occupancy=4))]
    cukiln.install()
    with online.expect_runs(frontend=2, assembler=2):
        assert [
            launch_compile(kernel),
            launch_compile(kernel.replace_hints(occupancy=4)),
        ] == expected


@pytest.mark.parametrize("version", [None, "13.2"])
def test_an_export_of_several_signatures_is_served(online, cold, version):
    kernel = cold()
    signatures = [signature(symbol="named"), signature(array(base_addr_divisible_by=16))]
    expected = export(kernel, signatures, "none", bytecode_version=version)
    cukiln.install()
    with online.expect_runs(frontend=1, assembler=1):
        assert export(kernel, signatures, "none", bytecode_version=version) == expected


@pytest.mark.quick
def test_a_launch_an_export_and_the_client_share_one_entry(online, client, cold):
    kernel = cold()
    cukiln.install()
    with online.expect_runs(frontend=1, assembler=1):
        cubin = client.compile(kernel, signature(), "sm_90").cubin
        assert launch_compile(kernel)[0] == export(kernel) == cubin


def test_exported_bytecode_is_stocks_with_real_paths(online, cold):
    kernel = cold()
    expected = bytecode(kernel, debug_info="line")
    cukiln.install()
    with online.expect_runs(frontend=0, assembler=0):
        assert bytecode(kernel, debug_info="line") == expected


def test_a_call_that_wants_ir_gets_it_with_a_shared_cubin(online, cold):
    from cuda.tile import _compile

    kernel = cold()
    cukiln.install()
    with online.expect_runs(frontend=0, assembler=1):
        result = _compile.compile_tile(kernel._pyfunc, [signature()], "sm_90", return_final_ir=True)
    cukiln.uninstall()
    assert (len(result.final_ir), result.bytecode, result.cubin) == (1, None, stock(kernel))


def test_dumps_are_written_also_when_the_cubin_is_cached(client, write, tmp_path):
    module = write(filling())
    client.compile(module.kernel, signature(), "sm_90")
    result = programs.compile_in_new_process(module.__file__, CUDA_TILE_DUMP_BYTECODE=tmp_path)
    assert (result["route"], result["outcome"]) == ("bytecode", "local_hit")
    assert len(list(tmp_path.glob("kernel.*.tileirbc"))) == 1


@pytest.mark.quick
def test_uninstall_undoes_any_number_of_installs(online, cold):
    from cuda.tile import _compile

    expected = ct.kernel._compile, _compile.compile_tile
    cukiln.install()
    cukiln.install(options=cukiln.CompileOptions().opt_level(1))
    imported_meanwhile = _compile.compile_tile
    cukiln.uninstall()
    assert (ct.kernel._compile, _compile.compile_tile) == expected
    with online.expect_runs(frontend=0, assembler=0):
        assert imported_meanwhile(cold()._pyfunc, [signature()], "sm_90").cubin


def test_a_hit_repeats_the_frontends_warnings(online, new_cache, cold, monkeypatch):
    kernel = cold().replace_hints(num_worker_warps=4)
    for runs in (1, 0):
        monkeypatch.setenv("CUKILN_CACHE_DIR", str(new_cache()))
        cukiln.install()
        with online.expect_runs(runs, runs), pytest.warns(UserWarning, match="is ignored") as said:
            export(kernel, bytecode_version="13.2")
        assert len(said) == 1


@pytest.mark.quick
def test_a_hit_imports_no_compiler_and_starts_no_process(client, write, new_cache):
    module = write(filling())
    client.compile(module.kernel, signature(), "sm_90")
    code = f"""
        started = []
        kernel = load({module.__file__!r}).kernel
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        cukiln.install()
        launch_compile(kernel)
        heavy = ["cuda.tile._compile", "http.client", "ssl", "httpx", "redis", "pydantic"]
        print(json.dumps(started + [name for name in heavy if name in sys.modules]))
    """
    assert programs.reports(programs.start(code)) == [[]]
    assert programs.reports(programs.start(code, CUKILN_CACHE_DIR=new_cache())) == [[]]


@pytest.mark.quick
def test_a_later_cuda_tile_is_cached_at_the_assembler(online, cold, monkeypatch, warnings_of):
    from cuda.tile import _compile

    kernels, stock_compile = [cold(), cold()], ct.kernel._compile
    expected, before = [stock(kernel) for kernel in kernels], dict(vars(_compile))
    monkeypatch.setattr(ct, "__version__", "99.0.0")
    cukiln.install()
    with online.expect_runs(frontend=0, assembler=2):
        assert [export(kernel) for kernel in kernels * 2] == expected * 2
    assert ct.kernel._compile is stock_compile
    assert len(warnings_of()) == 1
    cukiln.uninstall()
    assert vars(_compile) == before


def test_a_frontend_that_no_worker_has_takes_the_bytecode_route(
    online, new_client, cold, monkeypatch
):
    from cukiln_compilers.cutile.adapter.versions import SUPPORTED

    monkeypatch.setitem(SUPPORTED, "1.9.0+patched", SUPPORTED[ct.__version__])
    monkeypatch.setattr(ct, "__version__", "1.9.0+patched")
    kernel = cold()
    result = new_client().compile(kernel, signature(), "sm_90")
    assert (result.reason, result.outcome) == ("no worker has this frontend", "compiled")
    assert result.cubin == stock(kernel)


def test_a_foreign_call_is_assembled_here_and_never_stored(online, client, cold, monkeypatch):
    """cuda.tile_preview is not public, so the frontend is made to report a preview feature."""
    from cukiln_compilers.cutile.adapter import frontend

    def with_preview(*arguments, stock=frontend._stock_get_bytecode, **options):
        return dataclasses.replace(stock(*arguments, **options), preview_features=("no-such",))

    monkeypatch.setattr(frontend, "_stock_get_bytecode", with_preview)
    monkeypatch.setattr(
        "cuda.tile._compile.CUDA_TILE_DUMP_BYTECODE", os.environ["CUKILN_CACHE_DIR"]
    )
    with online.expect_runs(0, 0), pytest.raises(ct.TileCompilerExecutionError) as raised:
        client.compile(cold(), signature(), "sm_90")
    assert "no-such" in raised.value.message


def test_a_programs_own_wrapper_of_compile_tile_sees_each_launch(online, cold):
    cukiln.install()
    from cuda.tile import _compile

    before = online.runs()
    with mock.patch.object(_compile, "compile_tile", side_effect=_compile.compile_tile) as spy:
        launch_compile(cold())
    assert (spy.call_count, online.runs()) == (1, (before[0] + 1, before[1] + 1))


@pytest.mark.parametrize("name", ["_get_max_supported_bytecode_version", "_transform_ir"])
def test_a_patch_to_the_compile_module_is_obeyed(online, cold, name):
    from cuda.tile import _compile

    def oldest(*_, **__):
        return _compile.BytecodeVersion.V_13_3

    patch = {"side_effect": oldest if "version" in name else _compile._transform_ir}
    with mock.patch.object(_compile, name, **patch):
        expected = stock(kernel := cold())
    cukiln.install()
    with mock.patch.object(_compile, name, **patch) as spy, online.expect_runs(0, 1):
        assert launch_compile(kernel)[0] == expected
    assert spy.called
    with online.expect_runs(1, 1):
        launch_compile(cold())


@pytest.mark.quick
def test_a_local_hit_loads_at_most_50_of_our_modules(online, write):
    code = f"""
        kernel = load({write(filling()).__file__!r}).kernel
        cukiln.install()
        launch_compile(kernel)
        print(json.dumps([name for name in sys.modules if name.startswith("cukiln")]))
    """
    code = "import json, sys, cukiln\nfrom tests.support.kernels import *\n" + textwrap.dedent(code)
    programs.run_alone(code)
    before = online.stats()["outcomes"]["local_hit"]
    loaded = json.loads(programs.run_alone(code))
    assert online.stats()["outcomes"]["local_hit"] == before + 1
    for_shims = [name for name in loaded if name.startswith("cukiln_compilers.cc")]
    assert len(loaded) - len(for_shims) <= 50 and len(for_shims) <= 5, loaded
