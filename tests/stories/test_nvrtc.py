import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cukiln
from cukiln import CompileOptions, NvrtcOptions
from cukiln_compilers.nvrtc.install import find_nvrtc
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_core.entries import CachedResult
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly
from tests.support import programs
from tests.support.kernels import new_number
from tests.support.network import Relay
from tests.support.nvrtc import direct, storing
from tests.support.requests import last_line, toolchain_of

SM_90 = NvrtcOptions(arch="sm_90")


def flags_of(service, result):
    return CachedResult.from_bytes(
        service.http.get(f"/v1/entries/{result.key}").content, result.key
    ).final.flags


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        (None, []),
        (NvrtcOptions(arch="compute_90"), ["--gpu-architecture=compute_90"]),
        (NvrtcOptions(std="c++20", extra=["-DX=1", "-w"]), ["--std=c++20", "-DX=1", "-w"]),
        (NvrtcOptions("sm_80", "c++17"), ["--gpu-architecture=sm_80", "--std=c++17"]),
    ],
)
def test_each_option_is_passed_only_when_set_and_the_output_is_nvrtcs(online, client, given, flags):
    source = storing()
    result = client.compile_nvrtc(source, given)
    assert (result.route, result.outcome, result.mode) == ("nvrtc", "compiled", Optimized(3, False))
    assert flags_of(online, result) == flags
    assert (result.ptx, result.cubin) == direct(source, *flags)
    assert (result.cubin is not None) == ("sm_" in str(flags))


@pytest.mark.quick
def test_three_targets_make_three_entries(client):
    source, targets = storing(), ["sm_80", "sm_90", "sm_90a"]
    results = [client.compile_nvrtc(source, NvrtcOptions(arch=target)) for target in targets]
    assert len({result.key for result in results}) == len({result.cubin for result in results}) == 3
    for target, result in zip(targets, results, strict=True):
        assert f".target {target}\n" in result.ptx


def test_a_template_instance_hits_with_its_lowered_names(online, new_cache):
    source = f"template <class T> __global__ void fill(T* p) {{ *p = {new_number()}; }}"
    code = f"""
        result = cukiln.Client().compile_nvrtc({source!r}, name_expressions=["fill<int>"])
        print(json.dumps([result.outcome, result.lowered_names, "cuda.tile" in sys.modules]))
    """
    code = "import json, sys, cukiln\n" + "\n".join(line.strip() for line in code.splitlines())
    for outcome in ("compiled", "hit"):
        ran = programs.run_alone(code, CUKILN_CACHE_DIR=new_cache())
        assert json.loads(ran) == [outcome, {"fill<int>": "_Z4fillIiEvPT_"}, False]


@pytest.fixture
def project(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path

    write("pyproject.toml", "")
    return write


@pytest.mark.parametrize(
    "including",
    [
        '#include "outer.h"',
        "  %: /* hm */ incl\\\nude <outer.h>",
        '#define NAME "outer.h"\n#include NAME',
        '#if __has_include("outer.h")\n#include "outer.h"\n#endif',
    ],
)
@pytest.mark.quick
def test_an_edited_or_shadowed_header_misses(client, project, including):
    project("late/outer.h", "#include <value.h>")
    root, (first, edited, shadowing) = project("early/other.h", ""), (new_number() for _ in "123")
    options = NvrtcOptions(extra=[f"-I{root}/early", "--include-path", f"{root}/late"])
    for name, value in (("late", first), ("late", edited), ("early", shadowing)):
        project(f"{name}/value.h", f"#define VALUE {value}")
        result = client.compile_nvrtc(storing("VALUE", including), options)
        assert (result.outcome, f", {value};" in result.ptx) == ("compiled", True)
    assert client.compile_nvrtc(storing("VALUE", including), options).outcome == "local_hit"


@pytest.mark.parametrize("info", ["none", "line", "full"])
def test_checkouts_share_and_a_fallback_gives_the_same_bytes(online, new_client, tmp_path, info):
    from tests.support.network import unused_url

    number, results = new_number(), []
    for checkout, url in (("one", None), ("two é", None), ("three", unused_url())):
        files = {
            "pyproject.toml": b"",
            "include/a.h": b'\xef\xbb\xbf#include "../common/b.h"\r\n// d\xe9j\xe0\r\n',
            "common/b.h": b"__device__ __noinline__ int value() { return %d + given(); }" % number,
        }
        for name, content in files.items():
            (tmp_path / checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / checkout / name).write_bytes(content)
        results.append(
            new_client(url, CUKILN_STRICT=0).compile_nvrtc(
                storing("value()", '#include "given.h"\n#include "a.h"'),
                NvrtcOptions("sm_90", extra=["-I", f"{tmp_path / checkout}/include"]),
                headers={"given.h": "__device__ __noinline__ int given() { return 1; }"},
                options=CompileOptions().debug_info(info),
            )
        )
    assert [result.outcome for result in results] == ["compiled", "hit", "fallback"]
    if info != "full":  # which also records the folder that NVRTC ran in
        assert len({(result.ptx, result.cubin) for result in results}) == 1
    assert (".loc" in results[0].ptx, ", debug" in results[0].ptx) == (
        info != "none",
        info == "full",
    )


def test_toolkit_headers_work_and_are_part_of_the_compiler(client, tmp_path):
    includes = "#include <cuda_fp16.h>\n#include <cuda/std/array>"
    value = f"__half2int_rn(__float2half(3.f)) + cuda::std::array<int, {new_number()}>().size()"
    assert client.compile_nvrtc(storing(value, includes), SM_90).cubin

    toolkit = find_nvrtc()._replace(files=[], header_folder=str(tmp_path))
    seen = set()
    for name, text in (("a.h", "1"), ("a.h", "2"), ("b.h", "")):
        time.sleep(0.02)  # before Linux 6.13, a file's times move in ticks
        (tmp_path / name).write_text(text)
        seen.add((toolkit.fingerprint(), toolkit.identity()))
    assert (
        len({identity for _, identity in seen})
        == len({fingerprint for fingerprint, _ in seen})
        == 3
    )


@pytest.mark.parametrize("has_nvrtc", [True, False])
def test_a_failure_carries_the_log_and_is_not_stored(
    online, client, project, monkeypatch, has_nvrtc
):
    if not has_nvrtc:
        monkeypatch.setattr("cukiln_compilers.nvrtc.compiler.find_nvrtc", lambda: None)
    root, before = project("inc/bad.h", "\nint x = nowhere;"), online.stats()["cubins"]
    with pytest.raises(cukiln.NvrtcError) as raised:
        client.compile_nvrtc('#include "bad.h"', NvrtcOptions(extra=[f"-I{root}/inc"]))
    assert 'inc/bad.h(2): error: identifier "nowhere" is undefined' in raised.value.log
    assert (str(root) in raised.value.log, online.stats()["cubins"]) == (has_nvrtc, before)


def test_a_warning_comes_back_on_a_hit(online, new_client):
    source = storing(before="#warning mind this")
    assert all("mind this" in new_client().compile_nvrtc(source).log for _ in "12")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"source": "int a;\nint\0 b;"}, "the source has a NUL byte on line 2"),
        ({"headers": {"a.h": "\0"}}, "the header 'a.h' has a NUL"),
        ({"options": CompileOptions().opt_level(1)}, "cannot honour Optimized"),
        ({"options": CompileOptions().sanitize_memcheck(True)}, "memcheck"),
        ({"options": CompileOptions().hints({"sm_90": cukiln.SMHints(occupancy=1)})}, "hints"),
        ({"extra": ["-G"]}, "-G contradicts the mode"),
        ({"extra": ["--generate-line-info"]}, "contradicts"),
        ({"extra": ["-Xptxas", "-O1"]}, "contradicts"),
        ({"extra": ["--ptxas-options=-v,-O0"]}, "contradicts"),
        ({"extra": ["-Ofc=max"]}, "contradicts"),
        ({"extra": ["--dopt=on"], "options": CompileOptions().debug_info("full")}, "contradicts"),
        ({"extra": ["-arch=sm_80"], "arch": "sm_90"}, "what arch already sets"),
        ({"extra": ["-dlto"]}, "other than PTX or a cubin"),
        ({"arch": "90"}, "must look like 'sm_90'"),
        ({"extra": "-w"}, "a list of flags"),
    ],
)
def test_a_mistake_is_refused_before_any_request(service, new_client, arguments, said):
    own = {name: arguments.pop(name) for name in ("arch", "extra") if name in arguments}
    with Relay(service.port) as relay, pytest.raises(cukiln.ConfigurationError, match=said):
        new_client(relay.url).compile_nvrtc(
            nvrtc_options=NvrtcOptions(**own), **{"source": ""} | arguments
        )
    assert relay.requests == []


def test_a_flag_that_agrees_with_the_mode_is_passed(client):
    given = NvrtcOptions("sm_90", extra=["-lineinfo", "-Xptxas=-O3", "-DFLAGS=-O1"])
    assert client.compile_nvrtc(storing(), given, options=CompileOptions().debug_info("line")).cubin


@pytest.mark.parametrize("where", ["source", "header", "flag", "pasted", "wrapped"])
def test_output_that_depends_on_the_clock_is_not_shared(online, client, where):
    arguments = {
        "source": ("#define NOW __TIME__", [], {}),
        "header": ('#include "now.h"', [], {"now.h": "#define NOW __DA\\\nTE__"}),
        "flag": ("", ["-DNOW=__TIME__"], {}),
        "pasted": ("#define JOIN(a, b) a##b\n#define NOW JOIN(__TI, ME__)\n", [], {}),
        "wrapped": ("#define OWN(x) __##x##__\n#define NOW OWN(DATE)", [], {}),
    }
    (before, extra, headers), stored = arguments[where], sorted(online.stored_cubins())
    for _ in range(2):
        result = client.compile_nvrtc(storing("NOW[1]", before), NvrtcOptions(extra=extra), headers)
        assert (result.outcome, result.reason) == ("compiled", "depends on the clock")
    assert sorted(online.stored_cubins()) == stored


def test_an_absolute_include_is_compiled_here_and_never_cached(client, project):
    for value in (new_number(), new_number()):
        root = project("value.h", f"#define VALUE {value}")
        result = client.compile_nvrtc(storing("VALUE", f'#include "{root}/value.h"'))
        assert (result.outcome, result.reason) == ("fallback", "includes that cannot travel")
        assert f", {value};" in result.ptx


def test_an_include_cannot_read_a_workers_files(service, tmp_path):
    """A client would not send these, so the requests are made by hand."""
    (private := tmp_path / "private.h").write_text("#error the contents")
    assembly = Assembly(toolchain_of(service).nvrtc, "", Optimized(3, False), False)
    plain = NvrtcRequest(assembly, "", None, [], {}, [], [], {}, "")
    in_python = os.path.join(os.path.dirname(os.__file__), "this.py")
    for change in (
        {"source": f'#include "{private}"'},
        {"source": f'#include "{"../" * 20}{private}"'},
        {"source": '#include "private.h"', "extra": [f"-I{tmp_path}"]},
        {"extra": [f"--pre-include={private}"]},
        {"source": f'#include "{in_python}"'},
        {"source": f'#include "{os.path.realpath(sys.executable)}"'},
    ):
        sent = plain._replace(**change).to_json()
        log = last_line(service.http.post("/v1/compile/nvrtc", json=sent))[0]["failure"]["log"]
        assert "open source file" in log
        assert "the contents" not in log
    for path in ("../x.h", "/x.h", "0/../../x.h"):
        sent = plain._replace(files={path: ""}).to_json()
        assert service.http.post("/v1/compile/nvrtc", json=sent).status_code == 422


def test_simultaneous_requests_make_one_run(online, new_client):
    source, clients = storing(before="#include <cuda_fp16.h>"), [new_client() for _ in range(16)]
    before = online.stats()["nvrtc_runs"]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda client: client.compile_nvrtc(source, SM_90), clients))
    assert (online.stats()["nvrtc_runs"], len({r.cubin for r in results})) == (before + 1, 1)


@pytest.mark.quick
def test_with_no_server_it_falls_back_once_and_then_hits_locally(new_client, warnings_of):
    client, source = new_client(), storing()
    results = [client.compile_nvrtc(source, SM_90) for _ in range(2)]
    assert [result.outcome for result in results] == ["fallback", "local_hit"]
    assert (results[1].cubin, len(warnings_of())) == (direct(source, "-arch=sm_90")[1], 1)
