"""A call behaves as the real compiler's does, whether or not it is cached."""

import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from cukiln_compilers.cc import CcReason
from tests.support.service import is_gone, wait_until
from tests.support.with_cc import SLOW, child_of, finish, result_of, stock, write

WARNS = {
    "src/x.c": '#include "w.h"\nint f(void) { return $N; }\n',
    "inc/w.h": "static int unused;\n",
}


@pytest.mark.parametrize("name", ["plain", "a b#c$d é"])
@pytest.mark.parametrize(
    "command",
    [
        "gcc -Wall '-I$PWD/inc' -c '$PWD/src/x.c' -o x.o -MD -MP",
        "gcc -Wall -Iinc -c src/x.c -MMD -MF x.d -MT first -MQ 'a$b'",
        "clang -Wall -isystem '$PWD/inc' -include stdio.h -c '$PWD/src/x.c' -MD",
    ],
)
def test_a_hit_in_another_folder_has_its_paths_in_messages_and_dependencies(
    alone, project, command, name
):
    alone.call(command, project(WARNS, "first"))
    folder = project(WARNS, name)
    expected = stock(command, folder)
    made = {path: path.read_bytes() for path in (folder / "x.o", folder / "x.d")}
    write(folder, {"x.o": None, "x.d": None})
    called = alone.call(command, folder)
    assert (called.outcome, called.said) == ("local_hit", expected.said)
    assert {path: path.read_bytes() for path in made} == made


@pytest.mark.parametrize("phase", ["-c", "-cubin", "-ptx", "-fatbin"])
def test_nvcc_is_served_in_any_folder(alone, project, phase):
    files = {"k.cu": '#include "v.h"\n__global__ void k(int* p) { int unused; *p = V; }'}
    first, second = (project(files | {"v.h": "#define V $N"}) for _ in range(2))
    command = f"$NVCC {phase} $PWD/k.cu -o out -arch=sm_90 -Xptxas -w -MD -MP -MF k.d"
    assert alone.call(command, first).outcome == "fallback"
    expected, listed = stock(command, second), (second / "k.d").read_bytes()
    by_stock = (second / "out").read_bytes()
    write(second, {"k.d": None, "out": None})
    called = alone.call(command, second)
    assert (called.outcome, called.said) == ("local_hit", expected.said)
    assert b"unused" in called.stderr
    assert (second / "k.d").read_bytes() == listed
    assert (second / "out").read_bytes() == (first / "out").read_bytes()
    if phase in ("-ptx", "-cubin"):  # the others name their source or their temporary files
        assert (second / "out").read_bytes() == by_stock


def test_nvccs_debug_info_for_the_host_is_shared(alone, project):
    files = {"k.cu": "#include <cassert>\n__global__ void k(int* p) { assert(*p == $N); }"}
    outcomes = [alone.call("$NVCC -g -c $PWD/k.cu", project(files)).outcome for _ in range(2)]
    assert outcomes == ["fallback", "local_hit"]


def test_relocatable_units_that_are_alike_keep_their_own_symbols(alone, project):
    source = "static __global__ void k() {}\nstatic int run = (k<<<1, 1>>>(), 0);"
    folder = project({"a/k.cu": source, "b/k.cu": source})
    for part in "ab":
        assert alone.call("$NVCC -dc $PWD/k.cu", folder / part).outcome == "fallback"
    assert stock("$NVCC -dlink a/k.o b/k.o", folder).status == 0


def test_reports_and_debug_info_have_relative_paths_and_are_shared(alone, project):
    source = (
        '#include <stdio.h>\nint main() { printf("%s:%d", __FILE__, __LINE__); return 0 * $N; }'
    )
    files = {"src/x.c": source, "build/keep": "", ".git/HEAD": ""}
    for outcome in ("fallback", "local_hit"):
        folder = project(files)
        assert alone.call(f"gcc -g {folder}/src/x.c -o x", folder / "build").outcome == outcome
        assert result_of(folder / "build/x") == "./src/x.c:2"
        assert bytes(folder.parent) not in (folder / "build/x").read_bytes()


@pytest.mark.parametrize(
    ("compiler", "shown", "variables"),
    [
        ("gcc", "puts(__FILE__)", {}),
        ("gcc", 'printf("%s:%d", __FILE__ + 1, __LINE__)', {}),
        ("gcc", 'printf("%s:%d", __builtin_FILE(), __LINE__)', {}),
        ("gcc", 'printf("%s:%d", __FILE__, __LINE__)', {"CUKILN_PATH_MAP": "off"}),
        ("gcc -fmacro-prefix-map=$PWD=/own", 'printf("%s:%d", __FILE__, __LINE__)', {}),
        ("clang -ffile-prefix-map=$PWD=/own", 'printf("%s:%d", __FILE__, __LINE__)', {}),
        ("clang++ -std=c++14", "[](auto) { puts(__PRETTY_FUNCTION__); }([] {})", {}),
    ],
)
def test_a_path_that_the_program_uses_is_stocks(new_machine, project, compiler, shown, variables):
    machine, command = new_machine(CUKILN_URL="off", **variables), f"{compiler} -w $PWD/x.c -o x"
    for _ in range(2):
        folder = project({"x.c": f"#include <stdio.h>\nint main() {{ {shown}; }}"})
        stock(command, folder)
        expected = result_of(folder / "x")
        assert "/" in expected
        machine.call(command, folder)
        assert machine.call(command, folder).outcome == "local_hit"
        assert result_of(folder / "x") == expected


def test_line_info_of_a_kernel_names_this_machines_source(alone, project):
    for _ in range(2):
        folder = project({"k.cu": "__global__ void k(int* p) { *p = $N; }"})
        assert alone.call("$NVCC -ptx -lineinfo $PWD/k.cu", folder).outcome == "fallback"
        assert f'"{folder}/k.cu"' in (folder / "k.ptx").read_text()
    assert alone.call("$NVCC -ptx -lineinfo $PWD/k.cu", folder).outcome == "local_hit"


def test_any_other_call_is_the_real_compilers_and_is_counted(alone, project):
    files = {"x.c": "int x;", "y.c": "int y;", "bad.c": "int x = ;", "s.s": "nop\n"}
    folder = project(files | {"link.o": Path("behind")})
    alone.call("gcc -c x.c", folder)
    for command, reason in {
        "gcc -E x.c": CcReason.NOT_ONE_COMPILE,
        "gcc -c x.c y.c": CcReason.NOT_ONE_COMPILE,
        "gcc -c s.s": CcReason.NOT_ONE_COMPILE,
        "gcc -shared x.o -o x.so": CcReason.NOT_ONE_COMPILE,
        "$NVCC -E x.c": CcReason.NOT_ONE_COMPILE,
        "gcc -c x.c --coverage": CcReason.UNKNOWN_FLAG,
        "gcc -c x.c -gsplit-dwarf": CcReason.UNKNOWN_FLAG,
        "gcc -c x.c -fprofile-use": CcReason.UNKNOWN_FLAG,
        "gcc -c x.c -Wa,-adhln=listing": CcReason.UNKNOWN_FLAG,
        "gcc -c x.c -o ''": CcReason.UNKNOWN_FLAG,
        "gcc x.c -shared -o x.so -Wl,-Map=map": CcReason.UNKNOWN_FLAG,
        "$NVCC -c x.c -keep": CcReason.UNKNOWN_FLAG,
        "$NVCC -c x.c '-DX=$HOME'": CcReason.UNKNOWN_FLAG,
        "gcc -c missing.c": CcReason.UNUSUAL_FILE,
        "gcc -c x.c -o x.c": CcReason.UNUSUAL_FILE,
        "gcc -c x.c -o link.o": CcReason.UNUSUAL_FILE,
        "gcc -c x.c -o missing/x.o": CcReason.UNUSUAL_FILE,
        "gcc -c bad.c": CcReason.FAILED,
    }.items():
        called = alone.call(command, folder)
        assert (called.outcome, called.reason) == ("fallback", reason), command
        assert called.said == stock(command, folder).said, command
    assert (folder / "x.c").read_text() == "int x;"
    counted = len(alone.compiles)
    for question in ("gcc --version", "gcc -dumpmachine", "$NVCC --version"):
        assert finish(alone.start(question, folder)).said == stock(question, folder).said
    assert len(alone.compiles) == counted


def test_standard_input_reaches_the_compiler(alone, project):
    process = alone.start("gcc -xc -E -P -", project({"x": ""}), stdin=subprocess.PIPE)
    assert finish(process, b"#define A 7\nA").stdout.strip() == b"7"


def test_messages_have_colors_only_at_a_terminal(alone, project):
    folder, command = project(WARNS), "gcc -Wall -Iinc -c src/x.c"
    for _ in range(2):
        screen, terminal = pty.openpty()
        finish(alone.start(command, folder, {"TERM": "xterm"}, stderr=terminal))
        assert b"\x1b[" in os.read(screen, 4096)
        os.close(screen)
        os.close(terminal)
        wait_until(lambda: alone.compiles)
        assert alone.call(command, folder).said == stock(command, folder).said
    assert [each["outcome"] for each in alone.compiles[2:]] == ["local_hit"] * 2


def test_outputs_have_the_callers_permissions(alone, project):
    folder = project({"x.c": "int main() {}"})
    for mask in (0o022, 0o077, 0o022):
        finish(alone.start("gcc x.c -o x", folder, umask=mask))
        assert (folder / "x").stat().st_mode & 0o777 == 0o777 & ~mask
        (folder / "x").unlink()
    assert wait_until(lambda: alone.compiles[2:])[0]["outcome"] == "local_hit"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_compiler_and_nothing_is_stored(alone, project, number):
    folder = project({"x.c": SLOW})
    process = alone.start("gcc -c x.c", folder)
    (stage := child_of(process, "cc1")).suspend()
    driver = stage.parent()
    process.send_signal(number)
    assert process.wait(30) == -number
    wait_until(lambda: is_gone(driver))
    stage.kill()
    finish(process)
    assert not (folder / "x.o").exists()
    assert alone.call("gcc -c x.c", folder).outcome == "fallback"


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_helper_that_dies_or_freezes_fails_no_compile(alone, project, fault):
    folder = project({"x.c": SLOW, "y.c": "int y;"})
    process = alone.start("gcc -c x.c", folder)
    child_of(process, "cc1")
    [helper] = alone.helpers
    getattr(helper, fault)()
    later = alone.start("gcc -c y.c", folder)
    assert [finish(process).said, finish(later).said] == [(0, b"", b"")] * 2
    assert (folder / "x.o").exists() and (folder / "y.o").exists()
    if fault == "suspend":
        helper.kill()


@pytest.mark.parametrize("by_links", [False, True])
def test_a_users_ccache_stays_ahead_and_keeps_working(new_machine, project, monkeypatch, by_links):
    folder = project({"x.c": "int x = $N;", "links/gcc": Path(shutil.which("ccache"))})
    monkeypatch.setenv("PATH", f"{folder}/links:" * by_links + os.environ["PATH"])
    monkeypatch.setenv("CCACHE_DIR", str(folder / "ccache"))
    machine = new_machine(CUKILN_URL="off")
    for _ in range(2):
        command = "gcc -c x.c" if by_links else "ccache gcc -c x.c"
        assert finish(machine.start(command, folder)).said == (0, b"", b"")
    assert "direct_cache_hit\t1" in result_of(["ccache", "--print-stats"])
    machine.close()
    assert [each["reason"] for each in machine.compiles].count("no server") == 1


def test_a_link_to_a_shim_keeps_its_name(alone, project):
    shim = Path(shutil.which("clang", path=alone.environment["PATH"]))
    folder = project({"x.cc": "int main() { return !new int; }", "clang++": shim})
    assert alone.call("./clang++ x.cc -o x", folder).said == (0, b"", b"")
