"""The mode, from variables and setters in new processes to the real assembler's flags."""

import hashlib
import sqlite3

import pytest

from cukiln_core.entries import CachedResult
from tests.support import programs
from tests.support.assemblers import logging_wrapper
from tests.support.kernels import bytecode, filling, stock

DEV_BUILD = {"EXPERIMENTAL_CUDA_TILE_DEBUG_BUILD": "1"}
FLAGS = [
    ("", {}, "--opt-level 0 --device-debug"),
    (".opt_level(3)", {}, "--opt-level 3"),
    (".debug_info('full').opt_level(3)", {}, "--opt-level 3"),
    (".opt_level(3).debug_info('full')", {}, "--opt-level 0 --device-debug"),
    ("", {"DEBUG": "none"}, "--opt-level 3"),
    (
        "",
        {"DEBUG": "full", "SANITIZE": "memcheck"},
        "--opt-level 0 --device-debug --sanitize=memcheck",
    ),
    ("", {"OPT_LEVEL": "1", "DEBUG": "line"}, "--opt-level 1 --lineinfo"),
    (".opt_level(1).sanitize_memcheck(True)", {"SANITIZE": "none"}, "--opt-level 1"),
    (".debug_info('full')", {"OPT_LEVEL": " 2 ", "DEBUG": "LINE"}, "--opt-level 2 --lineinfo"),
    (".opt_level(2)", {"OPT_LEVEL": "", "DEBUG": " ", "SANITIZE": ""}, "--opt-level 2"),
]


def jit(variables):
    return {f"CUTILE_JIT_{name}": value for name, value in variables.items()}


def launching(path, options="None"):
    return f"""
        cukiln.install(options={options})
        print(json.dumps(hashlib.sha256(launch_compile(load({path!r}).kernel)[0]).hexdigest()))
    """


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """One wrapper and one cache for the module, so that the wrapper is hashed once."""
    folder = tmp_path_factory.mktemp("logged")
    assembler, flags = logging_wrapper(folder)
    return {"CUTILE_TILEIRAS_PATH": assembler, "CUKILN_CACHE_DIR": folder / "cache"}, flags


@pytest.mark.parametrize(("setters", "variables", "expected"), FLAGS)
def test_the_flags_that_tileiras_gets_in_a_dev_build(logged, write, setters, variables, expected):
    settings, flags = logged
    options, before = f"cukiln.CompileOptions(){setters}", len(flags())
    code = programs.compiling(write(filling()).__file__, options)
    code += f"cukiln.install(options={options})\n"
    code += f"launch_compile(load({write(filling()).__file__!r}).kernel)"
    programs.reports(programs.fork(code, **settings, **DEV_BUILD, **jit(variables)))
    assert flags()[before:] == [expected, expected]


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"DEBUG": "full", "OPT_LEVEL": "2"}, ["CUTILE_JIT_DEBUG", "CUTILE_JIT_OPT_LEVEL"]),
        ({"DEBUG": "full", "OPT_LEVEL": "0"}, ["CUTILE_JIT_DEBUG", "CUTILE_JIT_OPT_LEVEL"]),
        ({"DEBUG": "1"}, ["CUTILE_JIT_DEBUG"]),
        ({"OPT_LEVEL": "4"}, ["CUTILE_JIT_OPT_LEVEL"]),
        ({"SANITIZE": "racecheck"}, ["CUTILE_JIT_SANITIZE"]),
    ],
)
def test_a_bad_variable_stops_before_any_request_or_assembler(
    service, logged, write, variables, named
):
    from tests.support.network import Relay

    (settings, flags), path = logged, write(filling()).__file__
    before = flags()
    with Relay(service.port) as relay:
        for code in (programs.compiling(path), launching(path)):
            process = programs.fork(code, CUKILN_URL=relay.url, **settings, **jit(variables))
            error = programs.finish(process).stderr.splitlines()[-1]
            assert all(word in error for word in ["ConfigurationError", *named])
    assert (relay.requests, flags()) == ([], before)


def test_the_variables_are_read_once(online, write):
    code = programs.compiling(write(filling()).__file__)
    code = code + "os.environ['CUTILE_JIT_DEBUG'] = 'full'\n" + code
    first, second = programs.reports(programs.fork(code, CUTILE_JIT_DEBUG="none"))
    assert first["mode"] == second["mode"] == "Optimized(level=3, lineinfo=False)"


def test_ready_made_bytecode_ignores_the_variables(online, cold):
    code = f"report(cukiln.Client().compile_tileir({bytecode(cold())!r}, 'sm_90'))"
    variables = jit({"DEBUG": "full", "SANITIZE": "memcheck"})
    [with_them], [without] = (programs.reports(programs.fork(code, **v)) for v in (variables, {}))
    assert with_them["mode"] == "Optimized(level=3, lineinfo=False)"
    assert with_them["key"] == without["key"]


def test_processes_share_an_entry_exactly_when_their_modes_agree(online, write, new_cache):
    module = write(filling())

    def compile_with(options="None", **variables):
        return programs.compile_in_new_process(
            module.__file__, options, CUKILN_CACHE_DIR=new_cache(), **jit(variables)
        )

    with online.expect_runs(frontend=3, assembler=3):
        unset = compile_with()
        by_variable = {info: compile_with(DEBUG=info) for info in ("none", "line", "full")}
    outcomes = [result["outcome"] for result in (unset, *by_variable.values())]
    assert outcomes == ["compiled", "compiled", "hit", "compiled"]
    assert len({result["key"] for result in by_variable.values()}) == 3

    with online.expect_runs(frontend=0, assembler=0):
        for info, result in by_variable.items():
            expected = hashlib.sha256(stock(module.kernel, debug_info=info)).hexdigest()
            by_code = compile_with(f"cukiln.CompileOptions().debug_info({info!r})")
            launcher = programs.fork(
                launching(module.__file__), CUKILN_CACHE_DIR=new_cache(), CUTILE_JIT_DEBUG=info
            )
            assert by_code["key"] == result["key"]
            assert [result["cubin"]] == [expected] == programs.reports(launcher)


def test_a_worker_records_its_flags_and_sql_holds_only_real_modes(online, write):
    variables = jit({"DEBUG": "full", "SANITIZE": "memcheck"})
    key = programs.compile_in_new_process(write(filling()).__file__, **variables)["key"]
    entry = CachedResult.from_bytes(online.http.get(f"/v1/entries/{key}").content, key).final
    assert " ".join(entry.flags).endswith("--opt-level 0 --device-debug --sanitize=memcheck")
    assert online.sql("SELECT mode, memcheck FROM requests WHERE key = ?", key) == [("debug", 1)]
    with pytest.raises(sqlite3.IntegrityError, match="requests_mode"):
        online.sql("UPDATE requests SET mode = 'O3+debug' WHERE key = ?", key)
