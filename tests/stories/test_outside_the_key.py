"""Nothing that is not in the key can change a cubin."""

import functools
import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cuda.tile as ct
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukiln
from cukiln_compilers import variables
from cukiln_compilers.cutile.adapter.patches import find_patches
from cukiln_compilers.cutile.adapter.rebuild import _Rebuilt
from cukiln_compilers.cutile.adapter.snapshot import Reach
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.cutile.schema import SourceBody
from cukiln_core.errors import CannotCache
from cukiln_core.values import canonical_json
from examples import EXAMPLES
from tests.support import programs
from tests.support.assemblers import REAL
from tests.support.kernels import (
    HEADER,
    bytecode,
    export,
    filling,
    launch_compile,
    load,
    signature,
    stock,
)
from tests.support.nvrtc import direct, storing
from tests.support.requests import source_request

ACCOUNTED_FOR = {*variables.HARMLESS, *variables.TOOLKIT_ROOTS, *variables.NVRTC_OVERRIDES}
CHANGES_THE_CUBIN = "FINALIZER_USE_LEGACY_ELF_BUILDER"


@pytest.fixture
def traced(tmp_path):
    """Runs a command, and gives the variables that it and its children have read."""
    library, log = tmp_path / "trace.so", tmp_path / "getenv.log"
    source = Path(__file__).parents[1] / "support/trace_getenv.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)

    def run(*command):
        subprocess.run(command, env=programs.environment(LD_PRELOAD=library, GETENV_LOG=log))
        return set(log.read_text().split())

    return run


def test_every_variable_that_the_assembler_reads_is_accounted_for(traced, tmp_path):
    example, path = EXAMPLES["flash_attention"], tmp_path / "in"
    for target, *flags in (
        ("sm_80", "-O0", "--device-debug"),
        ("sm_90", "--lineinfo", "--sanitize=memcheck"),
        ("sm_100", "--remarks=all", "--host-arch=aarch64"),
        ("sm_99",),
    ):
        path.write_bytes(bytecode(example.kernel, example.signature(), "line"))
        read = traced(REAL, path, "-o", tmp_path / "out", "--gpu-name", target, *flags)
    assert {CHANGES_THE_CUBIN, "CUDA_ROOT"} <= read  # one is ptxas's, and one is tileiras's
    assert read - ACCOUNTED_FOR - {*variables.NOT_KEYED["assembler"]} == set()


def test_every_variable_that_nvrtc_reads_is_accounted_for(traced):
    source = storing("__DATE__[0]", "#include <cuda_fp16.h>\n#warning colours")
    code = f"""if True:
        import os
        from cukiln_compilers.nvrtc.install import find_nvrtc, include_flags
        from tests.support.nvrtc import direct
        folders = include_flags(find_nvrtc())
        open(os.environ["GETENV_LOG"], "w").close()  # what Python has read
        for flags in (["-arch=sm_90"], ["-arch=sm_100", "-G"], ["-lineinfo", "-rdc=true"]):
            direct({source!r}, *flags, *folders)
        os._exit(0)
    """
    read = traced(sys.executable, "-c", code)
    assert {CHANGES_THE_CUBIN, "EDG_BASE"} <= read
    assert read - ACCOUNTED_FOR - {*variables.NOT_KEYED["nvrtc"]} == set()


def test_the_harmless_variables_are(new_client, cold, tmp_path, monkeypatch):
    kernel, source = cold(), storing()
    plain = stock(kernel), direct(source, "-arch=sm_90")[1]
    for name in set(variables.HARMLESS) - {"PATH"}:
        is_path = name in ("HOME", "AS_SECURE_LOG_FILE") or name.startswith(("TEMP", "TMP"))
        monkeypatch.setenv(name, str(tmp_path) if is_path else "1")
    client = new_client()
    results = [
        client.compile(kernel, signature(), "sm_90"),
        client.compile_nvrtc(source, cukiln.NvrtcOptions("sm_90")),
    ]
    assert [(r.reason, r.cubin) for r in results] == [("server away", cubin) for cubin in plain]


@pytest.mark.parametrize("has_server", [True, False])
def test_another_variable_gives_stocks_cubin_and_shares_nothing(
    service, new_client, cold, monkeypatch, has_server
):
    client, kernel, source = new_client(service.url if has_server else None), cold(), storing()
    tile_ir = bytecode(kernel)

    def compile_each():
        return [
            client.compile(kernel, signature(), "sm_90"),
            client.compile_tileir(tile_ir, "sm_90"),
            client.compile_nvrtc(source, cukiln.NvrtcOptions("sm_90")),
        ]

    for _ in range(2):  # before the plain entries are there, and after
        with monkeypatch.context() as changed:
            changed.setenv(CHANGES_THE_CUBIN, "1")
            results, expected = compile_each(), stock(kernel)
        assert {(r.outcome, r.reason) for r in results} == {("fallback", "compiler variable set")}
        assert results[0].cubin == expected != stock(kernel) == compile_each()[0].cubin


def test_cuda_root_picks_the_companions_as_it_does_for_stock(
    new_client, cold, tmp_path, monkeypatch
):
    real = Path(REAL).parents[1]
    for folder in ("lib", "nvvm"):
        (tmp_path / folder).symlink_to(real / folder)
    (ptxas := tmp_path / "bin/ptxas").parent.mkdir()
    ptxas.write_text(f'#!/bin/sh\n{CHANGES_THE_CUBIN}=1 exec {real}/bin/ptxas "$@"\n')
    ptxas.chmod(0o755)
    plain = new_client().compile(kernel := cold(), signature(), "sm_90")
    monkeypatch.setenv("CUDA_ROOT", str(tmp_path))
    with cukiln.Client() as client:
        other = client.compile(kernel, signature(), "sm_90")
    assert plain.cubin != other.cubin == stock(kernel)


# The members of sys.flags that the frontend could feel, with the arguments that set them.
INTERPRETER_FLAGS = {
    "optimize": ["-O"],
    "bytes_warning": ["-b"],
    "dev_mode": ["-X", "dev"],
    "int_max_str_digits": ["-X", "int_max_str_digits=640"],
    "utf8_mode": ["-X", "utf8"],
    "warn_default_encoding": ["-X", "warn_default_encoding"],
    "hash_randomization": ["-R"],
}
HARMLESS_FLAGS = {
    *("debug", "dont_write_bytecode", "inspect", "interactive", "quiet", "verbose"),
    # They decide what is imported, and the request holds what was.
    *("ignore_environment", "isolated", "no_site", "no_user_site", "safe_path"),
}


def test_no_flag_of_the_interpreter_gives_another_cubin_than_stocks(online, write):
    assert set(sys.flags.__match_args__) <= {*INTERPRETER_FLAGS, *HARMLESS_FLAGS}
    values = ("ct.static_eval(111 if __debug__ else 222)", "333 if __debug__ else 444")
    code = f"""
from tests.support.kernels import *
import cukiln
for path in {[write(filling(value)).__file__ for value in values]}:
    result = cukiln.Client().compile(load(path).kernel, signature(), "sm_90")
    print(result.route, result.cubin == stock(load(path).kernel))
"""
    together = [word for words in INTERPRETER_FLAGS.values() for word in words]
    for flags, route in (([], "source"), (together, "bytecode")):
        command = [sys.executable, *flags, "-c", code]
        ran = subprocess.run(command, env=programs.environment(), capture_output=True, text=True)
        assert ran.stdout.split() == [route, "True", "source", "True"], ran.stderr


USES_A_VIEW = filling("x.tiled_view((16,)).num_tiles(0) + ct.sum(ct.ones((4, 4), ct.int32)).ndim")
PATCHES = {
    "method": "ct.TiledView.num_tiles = forty_two",
    "method with cuda-tile's name": "ct.TiledView.num_tiles = ct.function(forty_two)",
    "default": """
stub = inspect.unwrap(ct.sum)
stub.__kwdefaults__ = stub.__kwdefaults__ | {"keepdims": True}""",
    "constant": "import cuda.tile._bytecode.debug_info as d; d._PRODUCER = 'other'",
    "function of a pass": """
import cuda.tile._passes.ast2hir as first_pass
real = first_pass._fix_line_and_column_numbers
first_pass._fix_line_and_column_numbers = functools.wraps(real)(lambda tree, _: real(tree, 99))""",
    "implementation": """
from cuda.tile._ir.ops import tile_impl_registry as registry
registry.op_implementations[ct.ones] = registry.op_implementations[ct.zeros]""",
    "implementation that is a partial call": """
from cuda.tile._ir.ops import tile_impl_registry as registry
registry.op_implementations[ct.sum] = registry.op_implementations[ct.prod]""",
    "default in place": 'inspect.unwrap(ct.sum).__kwdefaults__["keepdims"] = True',
    "attribute of an object": """
from cuda.tile._ir.ops_utils import BINOP_REGISTRY as operations
operations["add"].impl = operations["sub"].impl""",
    "list": "import cuda.tile._passes.rewrite_patterns as p; p._patterns.reverse()",
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_that_a_kernel_reaches_is_obeyed(online, write, patch):
    """Whether it comes before cuKiln's first look at cuda-tile, or after."""
    path = write(USES_A_VIEW + "def forty_two(self, axis):\n    return 42\n").__file__
    code = f"""
import functools, inspect, cuda.tile._compile
module = load({path!r})
forty_two = module.forty_two
if child := os.fork():
    os.waitpid(child, 0)
    from cukiln_compilers.cutile.adapter.patches import find_patches
    assert not find_patches()
{PATCHES[patch]}
result = cukiln.Client().compile(module.kernel, signature(), "sm_90")
# A patch that may reach the assembler leaves the whole compile, and its paths, to cuda-tile.
is_stocks = result.cubin == stock(module.kernel) or result.cubin == export(module.kernel)
print(json.dumps([result.reason, is_stocks]), flush=True)
child or os._exit(0)
"""
    assert programs.reports(programs.fork(code)) == [["cuda.tile is patched", True]] * 2


def test_a_patch_that_is_undone_or_never_reached_costs_nothing(client, cold, monkeypatch):
    with mock.patch.object(ct.TiledView, "load"):
        assert find_patches() == ["cuda.tile._stub.TiledView.load"]
    monkeypatch.setattr(ct, "launch", mock.Mock())
    monkeypatch.setattr(ct, "my_helper", lambda: None, raising=False)
    for example in EXAMPLES.values():
        bytecode(example.kernel, example.signature())
    assert client.compile(cold(), signature(), "sm_90").route == "source"


@pytest.mark.parametrize("name", ["compile_cubin", "compile_tile"])
def test_a_patch_that_changes_the_assembly_goes_to_stock(online, cold, monkeypatch, name):
    from cuda.tile import _compile

    real, kernel = getattr(_compile, name), cold()
    without_lines = functools.wraps(real)(lambda *a, **k: real(*a, **k | {"debug_info": "none"}))
    plain = export(kernel)
    monkeypatch.setattr(_compile, name, without_lines)
    patched = export(kernel)
    cukiln.install()
    with online.expect_runs(0, 0):
        assert launch_compile(kernel)[0] == export(kernel) == patched != plain
    cukiln.uninstall()


def exactly(value):
    if isinstance(value, tuple | list):
        return type(value), [*map(exactly, value)]
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**5000), 2**5000)
        | st.floats()
        | st.text(st.sampled_from("a\0\n\u2028é\ud83d\ude00\U0001f600"), max_size=3),
        lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    )
)
def test_a_value_reaches_the_worker_exactly_or_is_not_sent(tmp_path_factory, value):
    module = load(tmp_path_factory.getbasetemp() / "wire.py", filling("V"))
    module.V = value
    try:
        request = source_request(module.kernel)
    except CannotCache:
        flat = json.dumps(value, ensure_ascii=False)
        assert len(flat) > 1000 or "\ud83d" in flat or "\ude00" in flat
        return
    body = SourceBody.model_validate_json(canonical_json(request.to_json())).model_dump()
    rebuilt = _Rebuilt(SourceRequest.from_json(json.loads(canonical_json(body))))
    assert exactly(rebuilt.of(Reach(rebuilt.call().function)).bindings["V"]) == exactly(value)


def test_a_long_list_is_left_to_the_frontend(client, write):
    kernel = write(filling("ct.static_eval(TABLE[3])", "TABLE = [*range(1_000_000)]")).kernel
    result = client.compile(kernel, signature(), "sm_90")
    assert (result.reason, result.cubin) == ("value that cannot be sent", stock(kernel))


@pytest.mark.parametrize("value", ["7", "ct.static_eval(hash(7))"], ids=["source", "bytecode"])
def test_a_client_on_another_cpu_gets_host_code_for_its_own(
    client, write, tmp_path, monkeypatch, value
):
    kernel = write(HEADER + filling(value)).kernel
    other = "aarch64" if os.uname().machine == "x86_64" else "x86_64"
    (tmp_path / "in").write_bytes(stock(kernel, output_format="tileir_bytecode"))
    flags = ["--gpu-name", "sm_90", "--lineinfo", f"--host-arch={other}"]
    subprocess.run([REAL, tmp_path / "in", "-o", tmp_path / "out", *flags], check=True)
    with_own = client.compile(kernel, signature(), "sm_90")
    monkeypatch.setattr("cukiln_compilers.tileiras.compiler.find_toolkit", lambda: None)
    with cukiln.Client() as bare:
        assert bare.compile(kernel, signature(), "sm_90").key == with_own.key
        monkeypatch.setattr("platform.machine", lambda: other)
        result = bare.compile(kernel, signature(), "sm_90")
    assert with_own.cubin != result.cubin == (tmp_path / "out").read_bytes()
