"""Real builds find the shims however they look for a compiler, and still work without cuKiln."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from cukiln_compilers.cc import CcReason, hook
from tests.support import programs
from tests.support.service import CUKILN, wait_until
from tests.support.with_cc import NVCC, TOOLKIT, result_of, stock, write

EXTENSION = {
    "include/v.h": "#define V $N\n",
    "k.cu": '#include "v.h"\n__global__ void k(int* p) { *p = V; }\n',
    "main.cpp": '#include <cassert>\n#include "v.h"\nint f(int x) { assert(x); return V; }\n',
}
NINJA = """
rule cxx
  command = {cxx} -MMD -MF $out.d -I{root}/include -fPIC -c $in -o $out
  depfile = $out.d
  deps = gcc
rule cuda
  command = {home}/bin/nvcc --generate-dependencies-with-compile --dependency-output $out.d $
    -ccbin {cc} -I{root}/include -isystem {home}/include --compiler-options '-fPIC' $
    -gencode=arch=compute_90,code=sm_90 --threads=1 -Xfatbin=-compress-all -c $in -o $out
  depfile = $out.d
  deps = gcc
build main.o: cxx {root}/main.cpp
build k.o: cuda {root}/k.cu
"""
# As PyTorch and FlashInfer do, it writes the compilers' paths into a build file.
BUILD = f"""
import os, subprocess
given = dict(cc=os.environ["CC"], cxx=os.environ["CXX"], home=os.environ["CUDA_HOME"])
open("build.ninja", "w").write({NINJA!r}.format(root=os.getcwd(), **given))
subprocess.run(["ninja"], check=True)
"""
CMAKE = """
cmake_minimum_required(VERSION 3.20)
project(demo C CXX)
add_executable(demo main.cpp v.c)
target_include_directories(demo PRIVATE include)
"""


@pytest.fixture
def run(new_cache, tmp_path):
    """Gives the process of a `cukiln run` on a new machine, with its summary."""

    def run(folder, *command, flags=(), **variables):
        given = {"CUKILN_CACHE_DIR": new_cache()} | variables
        whole = [*CUKILN, "run", "--json", tmp_path / "summary", *flags, "--", *command]
        ran = subprocess.run(
            whole, cwd=folder, env=programs.environment(**given), capture_output=True, text=True
        )
        ran.summary = json.loads((tmp_path / "summary").read_text())
        ran.outcomes = {name: n for name, n in ran.summary["outcomes"].items() if n}
        return ran

    return run


def test_ninja_builds_from_hits_and_then_has_nothing_to_do(online, run, project, monkeypatch):
    monkeypatch.setenv("CC", shutil.which("gcc"))
    monkeypatch.setenv("CXX", "c++")
    first, second = project(EXTENSION), project(EXTENSION, "elsewhere")
    assert run(first, sys.executable, "-c", BUILD).outcomes == {"compiled": 2}
    assert run(second, sys.executable, "-c", BUILD).outcomes == {"hit": 2}
    again = run(second, sys.executable, "-c", BUILD)
    assert "no work to do" in again.stdout and not again.outcomes
    assert str(first) not in (listed := stock("ninja -t deps", second).stdout.decode())
    assert listed.count(f"{second}/include/v.h") == 2

    # The build file names shims, which now run the real compilers.
    write(second, {"include/v.h": "#define V 2\n"})
    assert b"[2/2]" in stock("ninja", second).stdout
    assert b"no work to do" in stock("ninja", second).stdout


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_takes_it_as_a_launcher(online, project, new_cache, generator, monkeypatch):
    monkeypatch.setenv("CUKILN_PREFETCH", "0")
    files = {"CMakeLists.txt": CMAKE, ".git/HEAD": "", "include/v.h": "#define V $N\nint v();"}
    files |= {"v.c": '#include "v.h"\nint v() { return V; }'}
    files |= {"main.cpp": 'extern "C" {\n#include "v.h"\n}\nint main() { return v() != V; }'}
    launchers = " ".join(f"-DCMAKE_{each}_COMPILER_LAUNCHER=cukiln-cc" for each in ("C", "CXX"))
    before = online.stats()["uploads"]
    for number in range(2):
        folder, cache = project(files), str(new_cache())
        configure = f"cmake -B build -G '{generator}' -DCMAKE_BUILD_TYPE=Debug {launchers}"
        assert stock(configure, folder).status == 0
        assert stock("cmake --build build", folder, CUKILN_CACHE_DIR=cache).status == 0
        result_of(folder / "build/demo")
        wait_until(lambda: online.stats()["uploads"] - before == 2)
        assert b"Building" not in stock("cmake --build build", folder).stdout
        if number:
            objects = [each.read_bytes() for each in sorted(folder.glob("build/**/demo.dir/*.o"))]
            assert len(objects) == 2 and bytes(folder) not in b"".join(objects)
    job = os.environ["CUKILN_JOB"]
    uses = "SELECT sum(count) FROM uses WHERE job = ?"
    wait_until(lambda: online.sql(uses, job) == [(4,)])
    assert online.stats()["uploads"] - before == 2


def test_cmake_finds_cuda_through_the_shims(run, project):
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(demo CUDA)\nadd_library(k OBJECT k.cu)"
    lists += "\ntarget_include_directories(k PRIVATE include)"
    folder = project(EXTENSION | {"CMakeLists.txt": lists})
    # The wheels have no lib64, where nvcc's own profile would not look in any case.
    both = "cmake -B b -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY && cmake --build b"
    path, cache = f"{TOOLKIT}/bin:{os.environ['PATH']}", folder / "cache"
    variables = {"PATH": path, "CUKILN_URL": "off", "CUKILN_CACHE_DIR": cache}
    ran = run(folder, "sh", "-c", both, **variables)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    again = run(folder, "cmake", "--build", "b", "--clean-first", **variables)
    assert again.outcomes == {"local_hit": 1}


def test_a_toolkit_is_whole_around_each_shim(new_machine, monkeypatch):
    monkeypatch.setenv("PATH", f"{TOOLKIT}/bin:{os.environ['PATH']}")
    environment = new_machine().environment
    on_path = shutil.which("nvcc", path=environment["PATH"])
    for home in (environment["CUDA_HOME"], os.path.dirname(os.path.dirname(on_path))):
        assert home != str(TOOLKIT)
        assert os.path.samefile(
            f"{home}/include/cuda_runtime.h", TOOLKIT / "include/cuda_runtime.h"
        )
        assert os.path.samefile(f"{home}/bin/ptxas", TOOLKIT / "bin/ptxas")
        assert result_of([f"{home}/bin/nvcc", "--version"]) == result_of([NVCC, "--version"])
    assert shutil.which("python", path=environment["PATH"]) == shutil.which("python")
    assert "CC" not in environment and "CUDA_PATH" not in environment


def test_install_serves_the_programs_own_builds_until_uninstall(online, project, new_cache):
    code = """
        import subprocess
        before = dict(os.environ)
        cukiln.install()
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", "x.so", "x.c"], check=True, cwd=folder)
        if is_undone:
            cukiln.uninstall()
            assert dict(os.environ) == before
    """
    for is_undone, outcome in ((False, "compiled"), (True, "hit")):
        before, folder = online.stats()["outcomes"], project({"x.c": "int x = $N;"})
        given = f"\n        folder, is_undone = {str(folder)!r}, {is_undone}{code}"
        assert programs.reports(programs.start(given, CUKILN_CACHE_DIR=new_cache())) == []
        assert online.stats()["outcomes"] == before | {outcome: before[outcome] + 1}
        assert (folder / "x.so").exists()


def test_frontends_can_turn_it_off(online, run, project):
    folder = project({"x.c": "int x = $N;"})
    for command in ("gcc", "cukiln-cc gcc"):
        ran = run(folder, "sh", "-c", f"{command} -c x.c && rm x.o", CUKILN_FRONTENDS="cutile")
        assert (ran.returncode, ran.outcomes) == (0, {})


def test_a_folder_that_others_can_write_gets_no_shims(online, run, project):
    folder = project({"x.c": "int x;", "shims/keep": ""})
    (folder / "shims").chmod(0o777)
    ran = run(folder, "gcc", "-c", "x.c", CUKILN_SHIM_DIR=folder / "shims")
    assert (ran.returncode, ran.outcomes, os.listdir(folder / "shims")) == (0, {}, ["keep"])


def test_a_miss_without_the_right_to_upload_is_no_fault(online, run, project, new_cache):
    folder, both = project({"x.c": "int x = $N;", "y.c": "int y = $N;"}), "gcc -c x.c; gcc -c y.c"
    run(folder, "gcc", "-c", "x.c")
    how = {"flags": ["--min-hit-rate=50"], "CUKILN_UPLOAD": "0", "CUKILN_CACHE_DIR": new_cache()}
    ran = run(folder, "sh", "-c", both, **how)
    assert (ran.returncode, ran.outcomes) == (0, {"hit": 1, "fallback": 1})
    assert (ran.summary["reasons"], ran.summary["hit_rate"]) == ({CcReason.NOT_UPLOADED: 1}, 0.5)
    assert run(folder, "sh", "-c", both, **how).outcomes == {"local_hit": 2}


def test_a_server_that_is_away_is_counted_and_fails_only_a_strict_run(run, project):
    folder = project({"x.c": "int x;"})
    ran = run(folder, "gcc", "-c", "x.c")
    assert (ran.returncode, ran.summary["reasons"]) == (0, {"server away": 1})
    strict = run(folder, "gcc", "-c", "x.c", flags=["--strict"])
    assert strict.returncode == 1 and "cukiln: server away" in strict.stderr


def test_a_bundle_serves_another_folder_with_no_server(online, run, project, tmp_path):
    files = {"x.c": '#include "v.h"\nchar large[9 << 20] = {V};', "v.h": "#define V 1 // $N"}
    run(project(files), "gcc", "-c", "x.c")
    files["v.h"] = "#define V 2"  # so that a bundle needs the first entry too
    run(project(files), "gcc", "-c", "x.c", flags=["--export", tmp_path / "recorded"])
    exported = [*CUKILN, "export", tmp_path / "exported", "--job", os.environ["CUKILN_JOB"]]
    subprocess.run(exported, check=True, capture_output=True)
    for name in ("recorded", "exported"):
        folder = project(files)
        ran = run(folder, "gcc", "-c", "x.c", CUKILN_URL="off", CUKILN_BUNDLES=tmp_path / name)
        assert ran.outcomes == {"local_hit": 1}
        made = (folder / "x.o").read_bytes()
        assert stock("gcc -c x.c", folder).status == 0 and (folder / "x.o").read_bytes() == made
    assert "left out" in result_of([*CUKILN, "import", "--server", tmp_path / "recorded"])


def test_the_launcher_says_how_to_use_it_and_names_a_missing_compiler(project):
    folder = project({"x.c": ""})
    assert stock("cukiln-cc --help", folder).stderr.startswith(b"usage: cukiln-cc COMPILER")
    missing = stock("cukiln-cc no-such-cc -c x.c", folder)
    assert missing.status == 127 and b"cannot run no-such-cc" in missing.stderr


def test_the_helper_can_get_ready_before_the_first_call(alone, project, monkeypatch):
    for name, text in alone.environment.items():
        monkeypatch.setenv(name, text)
    hook.attach(None, None, None)
    helper = wait_until(lambda: alone.helpers)
    assert alone.call("gcc -c x.c", project({"x.c": "int x;"})).reason == "no server"
    assert (alone.helpers, len(alone.compiles)) == (helper, 1)
