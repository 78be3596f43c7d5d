"""CUDA C++ gets the files that NVRTC itself would, whichever way it is compiled."""

import os
import random
import subprocess
import sys
from collections import Counter

import pytest

import cukiln
from cukiln import NvrtcOptions
from cukiln._bundles.format import decode_bundle, encode_bundle
from tests.support.kernels import new_number
from tests.support.network import Relay, unused_url
from tests.support.nvrtc import direct, storing
from tests.support.service import CUKILN, wait_until

IN_PLACE = ("fallback", "includes that cannot travel")
HEADERS = 4
FOLDERS = ("a", "b", "a/sub", "b/sub", "other/deep", "other")
MACROS = """
#define TEXT(x) #x
#define EXPANDED_TEXT(x) TEXT(x)
#define JOIN(a, b) a##b
#define HAS(x) __has_include(x)
"""


@pytest.fixture(autouse=True)
def _empty_working_folder(tmp_path_factory, monkeypatch):
    """Direct NVRTC searches it, and cuKiln does not."""
    (folder := tmp_path_factory.mktemp("empty") / "1/2/3/4").mkdir(parents=True)
    monkeypatch.chdir(folder)


@pytest.fixture
def project(tmp_path):
    def write(name, text=None, link=None):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if link:
            (tmp_path / name).symlink_to(tmp_path / link)
        else:
            (tmp_path / name).write_text(text)
        return tmp_path

    write("pyproject.toml", "")
    return write


@pytest.fixture
def client_without_nvrtc(client, monkeypatch):
    monkeypatch.setattr("cukiln_compilers.nvrtc.compiler.find_nvrtc", lambda: None)
    return client


class RandomProject:
    """Each header adds a number to an array, and includes only headers of a higher index."""

    def __init__(self, root, seed):
        self.root, self.random, self.definitions = root, random.Random(seed), []
        (root / "pyproject.toml").touch()
        for folder in FOLDERS:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for link, target in (("link", "other/deep"), ("a/link", "b/sub"), ("twin", "a")):
            if self.random.random() < 0.4:
                (root / link).symlink_to(root / target)
        for _ in range(9):
            self.edit()
        spellings = ("a", "b", "a/sub", "a/sub/..", "link", "link/..", "twin", "b/../a", "missing")
        self.folders = self.random.sample(spellings, self.random.randint(1, 3))
        body = "".join(self.directive(self.random.randrange(2)) for _ in range(3))
        self.source = f"{MACROS}__device__ int seen[] = {{\n{body}{seed} }};\n"

    @property
    def flags(self):
        return [*(f"-I{self.root}/{folder}" for folder in self.folders), *self.definitions]

    def edit(self):
        """Writes, links or removes one header, which may then hide another or uncover it."""
        index = self.random.randrange(HEADERS)
        path, other = (self.root / self.random.choice(FOLDERS) / f"h{index}.h" for _ in range(2))
        kind = self.random.choice(["write"] * 5 + ["symlink", "hard link", "remove"])
        if kind == "write" or not other.exists() or other == path:
            once = self.random.choice(["", "#pragma once\n"])
            later = range(index + 1, HEADERS)
            nested = "".join(self.directive(n) for n in later if self.random.random() < 0.5)
            path.write_text(f"{once}{self.random.randrange(10**6)},\n{nested}")
            return
        target = other.resolve()
        if target != path:
            path.unlink(missing_ok=True)
            if kind != "remove":
                (os.symlink if kind == "symlink" else os.link)(target, path)

    def directive(self, index):
        choose = self.random.choice
        way = choose([""] * 8 + ["sub/", "../", "../b/", "sub/../", "link/../", "./"] * 2 + ["/"])
        way = f"{self.root}/{choose(FOLDERS)}/" if way == "/" else way
        name, macro = f"{way}h{index}.h", f"NAME_{self.random.randrange(10**9)}"
        before, operand = "", choose([f'"{name}"', f"<{name}>"])
        match choose(["literal"] * 6 + ["macro", "flag", "stringized", "pasted", "redefined"]):
            case "macro":
                before, operand = f'#define {macro} "{name}"\n', macro
            case "flag":
                self.definitions.append(f'-D{macro}="{name}"')
                operand = macro
            case "stringized":
                before, operand = f"#define {macro} {name}\n", f"EXPANDED_TEXT({macro})"
            case "pasted":
                before, operand = f'#define {macro}_X "{name}"\n', f"JOIN({macro}, _X)"
            case "redefined":
                before = f'#if 0\n#define {macro} "h3.h"\n#else\n#define {macro} "{name}"\n#endif\n'
                operand = macro
        question = choose(["__has_include"] * 5 + ["HAS"])
        then = choose([f"#include {operand}"] * 4 + ["-2,"])
        return f"{before}#if {question}({operand})\n{then}\n#else\n-1,\n#endif\n"


def test_generated_projects_give_what_nvrtc_gives(online, new_client, tmp_path, monkeypatch):
    served, away = new_client(), new_client(unused_url(), CUKILN_STRICT=0)
    outcomes, results = Counter(), set()
    for seed in range(int(os.environ.get("SEEDS", 24))):
        (root := tmp_path / str(seed)).mkdir()
        project = RandomProject(root, seed)
        for step in range(3):
            client = away if seed % 8 == 7 else served
            result = client.compile_nvrtc(project.source, NvrtcOptions(extra=project.flags))
            assert result.ptx == direct(project.source, *project.flags)[0], (seed, step)
            outcomes[result.outcome, result.reason] += 1
            results.add(result.ptx)
            for _ in range(3):
                project.edit()
    # So that neither way, nor the edits, can have been left out.
    assert min(outcomes["compiled", None], outcomes[IN_PLACE]) >= 10, outcomes
    assert len(results) > 30


@pytest.mark.parametrize(
    ("including", "flag"),
    [
        ("#include CONFIG", '-DCONFIG="sub/value.h"'),
        ("#include CONFIG", "-DCONFIG=<sub/value.h>"),
        ("#include CONFIG", '-DCONFIG="../common/value.h"'),
        ("#define IN(folder, file) EXPANDED_TEXT(folder/file)\n#include IN(sub, value.h)", "-w"),
        ("#include EXPANDED_TEXT(CONFIG)", "-DCONFIG=../common/value.h"),
        ("#include EXPANDED_TEXT(sm/__CUDA_ARCH__/value.h)", "-w"),
        ('#ifdef UNSET\n#include UNSET\n#endif\n#include "linked/value.h"', "-w"),
        ('#if HAS("sub/value.h")\n#include "sub/value.h"\n#endif', "-w"),
        ('#if !__has_include(CONFIG)\n#include "sub/value.h"\n#endif', '-DCONFIG="/no/such.h"'),
        ('#include "sub/value.h"\n#include "hard/value.h"', "-Xcudafe=--diag_suppress=177"),
    ],
)
def test_a_client_with_no_nvrtc_is_served(client_without_nvrtc, project, including, flag):
    for folder in ("include/sub", "common", "include/sm/900", "elsewhere"):
        root = project(f"{folder}/value.h", f"#define VALUE {new_number()}\n")
    project("include/linked", link="elsewhere")
    (root / "include/hard").mkdir()
    os.link(root / "include/sub/value.h", root / "include/hard/value.h")
    source, flags = storing("VALUE", MACROS + including), ["-arch=compute_90", flag]
    flags.append(f"-I{root}/include")
    result = client_without_nvrtc.compile_nvrtc(source, NvrtcOptions(extra=flags))
    assert (result.outcome, result.ptx) == ("compiled", direct(source, *flags)[0])


def test_a_header_that_includes_itself_travels(client_without_nvrtc, project):
    text = "#ifndef AGAIN\n#define AGAIN\n#include __FILE__\n#else\n"
    text += f"#define VALUE {(value := new_number())}\n#endif"
    source, flag = (
        storing("VALUE", '#include "value.h"'),
        f"-I{project('include/value.h', text)}/include",
    )
    lines = cukiln.CompileOptions().debug_info("line")  # only then is `__FILE__` absolute
    result = client_without_nvrtc.compile_nvrtc(source, NvrtcOptions(extra=[flag]), options=lines)
    assert (result.outcome, f", {value};" in result.ptx) == ("compiled", True)


def test_one_file_in_two_folders_travels_unless_both_can_be_read(client, project):
    project("a/value.h", f'#pragma once\n#include "inner.h"\nconst int VALUE = {new_number()};')
    project("a/inner.h", "#pragma once")
    root = project("b/only_here.h", '#include "value.h"')
    for name in ("value.h", "inner.h"):
        os.link(root / "a" / name, root / "b" / name)
    flags = [f"-I{root}/a", f"-I{root}/b"]
    for more, expected in (("", ("compiled", None)), ("#include <only_here.h>", IN_PLACE)):
        source = storing("VALUE", f"#include <value.h>\n{more}")
        result = client.compile_nvrtc(source, NvrtcOptions(extra=flags))
        assert ((result.outcome, result.reason), result.ptx) == (
            expected,
            direct(source, *flags)[0],
        )


def test_nothing_is_compiled_while_the_toolkits_includes_are_unknown(
    online, new_client, project, tmp_path, monkeypatch
):
    monkeypatch.setattr("cukiln_compilers.nvrtc.compiler.find_nvrtc", lambda: None)
    options = NvrtcOptions(extra=[f"-I{project('include/value.h', '')}/include"])
    with Relay(online.port) as relay:
        client = new_client(relay.url, CUKILN_CACHE_DIR=tmp_path / "cache")
        relay.refused_path = b"/v1/toolkit-includes/"
        with pytest.raises(cukiln.CacheError, match="this machine has no NVRTC"):
            client.compile_nvrtc(storing(before='#include "value.h"'), options)
        assert "/v1/compile/nvrtc" not in relay.paths()


def test_a_path_object_on_sys_path_does_not_stop_a_fallback(new_client, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [tmp_path, *sys.path])
    assert new_client().compile_nvrtc(storing()).reason == "server away"


@pytest.mark.parametrize("has_nvrtc", [True, False])
def test_a_file_that_only_a_toolkit_header_includes_travels(request, project, has_nvrtc):
    client = request.getfixturevalue("client" if has_nvrtc else "client_without_nvrtc")
    source = storing("VALUE", "#include <cuda/std/array>\n#ifndef VALUE\n#define VALUE 1\n#endif")
    options = NvrtcOptions(extra=[f"-I{project('include/unused.h', '')}/include"])
    assert ", 1;" in client.compile_nvrtc(source, options).ptx
    project(
        "include/cuda/std/cstdint",
        f"#define VALUE {(value := new_number())}\n#include_next <cuda/std/cstdint>",
    )
    result = client.compile_nvrtc(source, options)
    assert (result.outcome, f", {value};" in result.ptx) == ("compiled", True)


@pytest.mark.parametrize("how", ["in place", "imported", "with no index of includes"])
def test_a_bundle_does_not_hide_a_file_that_only_a_toolkit_header_includes(
    online, new_client, project, tmp_path, monkeypatch, how
):
    source = storing("VALUE", "#include <cuda/std/array>\n#ifndef VALUE\n#define VALUE 1\n#endif")
    source, bundle = source + f"// {new_number()}", tmp_path / "bundle"
    options = NvrtcOptions(extra=[f"-I{project('include/unused.h', '')}/include"])
    labelled = new_client(CUKILN_JOB=(job := f"includes-{new_number()}"))
    plain = labelled.compile_nvrtc(source, options)
    labelled.close()
    exporting = [*CUKILN, "export", "--job", job, bundle]
    wait_until(lambda: not subprocess.run(exporting).returncode)
    if how == "with no index of includes":
        with bundle.open("rb") as file:
            pieces = [*encode_bundle(decode_bundle(file)._replace(toolkit_includes={}))]
        bundle.write_bytes(b"".join(pieces))
    monkeypatch.setattr("cukiln_compilers.nvrtc.compiler.find_nvrtc", lambda: None)
    monkeypatch.setenv("CUKILN_CACHE_DIR", str(tmp_path / "cache"))
    if how == "imported":
        subprocess.run([*CUKILN, "import", bundle], check=True)
    else:
        monkeypatch.setenv("CUKILN_BUNDLES", str(bundle))
    with cukiln.Client("off") as bare:
        if how == "with no index of includes":  # any file might be such a one
            (tmp_path / "include/unused.h").unlink()
        assert bare.compile_nvrtc(source, options).ptx == plain.ptx
        project("include/cuda/std/cstdint", "#define VALUE 2\n#include_next <cuda/std/cstdint>")
        with pytest.raises(cukiln.CacheError):
            bare.compile_nvrtc(source, options)


def test_a_folder_behind_a_link_and_two_dots_is_the_one_that_the_system_opens(client, project):
    project("installed/include/value.h", "#define VALUE 1")
    project("checkout/include/value.h", f"#define VALUE {(value := new_number())}")
    project("checkout/package/empty", "")
    root = project("installed/package", link="checkout/package")
    options = NvrtcOptions(extra=[f"-I{root}/installed/package/../include"])
    result = client.compile_nvrtc(storing("VALUE", '#include "value.h"'), options)
    assert (result.outcome, f", {value};" in result.ptx) == ("compiled", True)


@pytest.mark.parametrize(
    ("including", "flag", "said"),
    [
        ("#include CONFIG", '-DCONFIG="{root}/value.h"', "absolute path"),
        ("#include EXPANDED_TEXT(CONFIG)", "-DCONFIG={root}/value.h", "macros could make"),
        (
            "#include <cuda/std/version>\n#include _CCCL_PP_CAT(CON, FIG)",
            '-DCONFIG="{root}/value.h"',
            "macros could make",
        ),
        ("#include <value.h>", "-Xcudafe=--sys_include={root}", "the flag -Xcudafe"),
        ("", "--pre-include={root}/value.h", "absolute path"),
    ],
)
def test_what_cannot_travel_is_compiled_in_place_and_says_why(
    online, client, project, monkeypatch, caplog, including, flag, said
):
    monkeypatch.setenv("CUKILN_LOG_LEVEL", "debug")
    stored = sorted(online.stored_cubins())
    for value in (new_number(), new_number()):
        options = NvrtcOptions(
            extra=[flag.format(root=project("value.h", f"#define VALUE {value}"))]
        )
        result = client.compile_nvrtc(storing("VALUE", MACROS + including), options)
        assert ((result.outcome, result.reason), f", {value};" in result.ptx) == (IN_PLACE, True)
    assert said in caplog.text
    assert sorted(online.stored_cubins()) == stored


@pytest.mark.parametrize("way", ["worker", "fallback", "in place"])
def test_the_working_folder_is_never_searched(online, new_client, project, monkeypatch, way):
    project("value.h", "#define VALUE 1")
    project("unfound.h", "")
    monkeypatch.chdir(project("include/value.h", f"#define VALUE {(value := new_number())}"))
    client = new_client(unused_url() if way == "fallback" else None, CUKILN_STRICT=0)
    options = NvrtcOptions(extra=["-Iinclude", "--time=times.csv" if way == "in place" else "-w"])
    result = client.compile_nvrtc(storing("VALUE", '#include "value.h"'), options)
    assert (f", {value};" in result.ptx, os.path.exists("times.csv")) == (True, way == "in place")
    with pytest.raises(cukiln.NvrtcError, match="cannot open source file"):
        client.compile_nvrtc('#include "unfound.h"', options)


def test_a_fallback_cannot_reach_the_temporary_folder_by_two_dots(
    new_client, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "stray.h").touch()
    source = '#if __has_include("../stray.h")\n#error found\n#endif'
    assert new_client().compile_nvrtc(storing(before=source)).reason == "server away"


@pytest.mark.parametrize(
    "kernel", ["__tile_global__ void k() {}", "#define K __tile_global__\nK void k() {}"]
)
def test_tile_kernels_are_refused_and_not_left_out(client, kernel):
    options = NvrtcOptions("sm_90", "c++20", ["--enable-tile"])
    assert client.compile_nvrtc(storing(), options).cubin
    with pytest.raises(cukiln.NvrtcError, match="only as Tile IR"):
        client.compile_nvrtc(storing(before=kernel), options)
    with pytest.raises(cukiln.ConfigurationError, match="other than PTX or a cubin"):
        NvrtcOptions(extra=["--tile-only"])
