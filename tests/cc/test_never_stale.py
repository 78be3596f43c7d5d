"""After each change to an input, a call gives what the stock compiler gives."""

import random
import shutil
import time
from pathlib import Path

import pytest

from cukiln_compilers.cc import CcReason
from tests.support.service import wait_until
from tests.support.with_cc import SLOW, child_of, finish, stock, write

USES_V = "int v = V;\n"
HAS = "#if {}\nint v = 1;\n#else\nint v = 2;\n#endif\n"


def v(number):
    return f"#define V {number}\n"


# The flags, the files, and the change.
CHANGES = {
    "a header is edited": ("", {"x.c": '#include "v.h"\n' + USES_V, "v.h": v(1)}, {"v.h": v(2)}),
    "a system header is edited under -MMD": (
        "-MMD -isystem sys",
        {"x.c": "#include <v.h>\n" + USES_V, "sys/v.h": v(1)},
        {"sys/v.h": v(2)},
    ),
    "a header appears earlier on the path": (
        "-Ia -Ib",
        {"x.c": "#include <sub/v.h>\n" + USES_V, "b/sub/v.h": v(1), "a/sub/other.h": ""},
        {"a/sub/v.h": v(2)},
    ),
    "a folder that was missing appears": (
        "-I$PWD/a -I$PWD/b",
        {"x.c": "#include <v.h>\n" + USES_V, "b/v.h": v(1)},
        {"a/v.h": v(2)},
    ),
    "a header shadows the system's": (
        "-Ia",
        {"x.c": "#include <limits.h>\nint v = CHAR_BIT;"},
        {"a/limits.h": "#define CHAR_BIT 9\n"},
    ),
    "a header appears beside its includer": (
        "-Ia -Ib",
        {"x.c": "#include <d/w.h>\n" + USES_V, "a/d/w.h": '#include "v.h"\n', "b/v.h": v(1)},
        {"a/d/v.h": v(2)},
    ),
    "the first of two headers goes": (
        "-Ia -Ib",
        {"x.c": "#include <v.h>\n" + USES_V, "a/v.h": v(1), "b/v.h": v(2)},
        {"a/v.h": None},
    ),
    "include_next finds another": (
        "-Ia -Ib -Ic",
        {"x.c": "#include <v.h>\n" + USES_V, "a/v.h": "#include_next <v.h>\n", "c/v.h": v(1)},
        {"b/v.h": v(2)},
    ),
    "a forced include appears here": (
        "-Ia -include v.h",
        {"x.c": USES_V, "a/v.h": v(1)},
        {"v.h": v(2)},
    ),
    "-imacros is edited": ("-imacros v.h", {"x.c": USES_V, "v.h": v(1)}, {"v.h": v(2)}),
    "has_include turns true": ("-Ia", {"x.c": HAS.format("__has_include(<o.h>)")}, {"a/o.h": ""}),
    "has_include turns false": (
        "",
        {"x.c": HAS.format('__has_include("o.h")'), "o.h": ""},
        {"o.h": None},
    ),
    "has_include in a wrapper": (
        "-Ia",
        {
            "x.c": "#define MY_HAS_INCLUDE(h) __has_include(h)\n"
            + HAS.format("MY_HAS_INCLUDE(<o.h>)")
        },
        {"a/o.h": ""},
    ),
    "has_include in another folder's macro": (
        "-Ia",
        {"x.c": "#include <m.h>\n" + HAS.format("O"), "a/m.h": '#define O __has_include("o.h")\n'},
        {"o.h": ""},
    ),
    "a computed include is shadowed": (
        "-Ia -DH='\"v.h\"'",
        {"x.c": "#include H\n" + USES_V, "a/v.h": v(1)},
        {"v.h": v(2)},
    ),
    "a computed include goes up a folder": (
        "-Ione/sub -Itwo/sub",
        {"x.c": "#define H <../v.h>\n#include H\n" + USES_V, "two/v.h": v(1)}
        | {"one/sub/keep": "", "two/sub/keep": ""},
        {"one/v.h": v(2)},
    ),
    "a computed include's link is moved": (
        "-isystem $PWD/a/long/way/down",
        {"x.c": "#define H <cfg.h>\n#include H\n" + USES_V, "1": v(1), "2": v(2)}
        | {"a/long/way/down/cfg.h": Path("../../../../1")},
        {"a/long/way/down/cfg.h": Path("../../../../2")},
    ),
    "a folder's link is moved": (
        "-Iinc",
        {"x.c": "#include <v.h>\n" + USES_V, "1/v.h": v(1), "2/v.h": v(2), "inc": Path("1")},
        {"inc": Path("2")},
    ),
    "a spliced and commented directive": (
        "-Ia",
        {"x.c": '# /* */ inc\\\r\nlude /* */ "v.h"\r\n' + USES_V, "a/v.h": v(1)},
        {"v.h": v(2)},
    ),
    "an options file is edited": ("@flags", {"x.c": USES_V, "flags": "-DV=1"}, {"flags": "-DV=2"}),
}


def assert_is_stocks(machine, command, folder, **variables):
    """Gives our call."""
    outputs = [folder / "x.o", folder / "x.d"]

    def take():
        found = [path.exists() and path.read_bytes() for path in outputs]
        for path in outputs:
            path.unlink(missing_ok=True)
        return found

    expected, made = stock(command, folder, **variables), take()
    called = machine.call(command, folder, **variables)
    assert (called.said, take()) == (expected.said, made), command
    return called


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_each_change_is_noticed_and_the_same_state_is_a_hit(alone, project, compiler):
    for name, (flags, files, change) in CHANGES.items():
        folder, objects = project(files), []
        command = f"{compiler} {flags} -DCASE={[*CHANGES].index(name)} -c x.c"
        for edit in ({}, change):
            write(folder, edit)
            outcomes = [assert_is_stocks(alone, command, folder).outcome for _ in range(2)]
            assert outcomes == ["fallback", "local_hit"], name
            stock(command, folder)
            objects.append((folder / "x.o").read_bytes())
        assert objects[0] != objects[1], name


def test_seeded_changes_give_what_an_uncached_build_gives(alone, project):
    choose, folders = random.Random(25), ["", "a/", "b/", "c/", "a/sub/", "b/sub/"]
    names = ["p.h", "q.h", "sub/p.h", "sub/r.h"]

    def body(own_name):
        lines = [f"#ifndef G{own_name[-3]}{(number := choose.randrange(4))}"]
        lines += [f"#define G{own_name[-3]}{number}", "#undef V", f"#define V (D + {number})"]
        for name in choose.sample(names, choose.randrange(3)):
            spelt = choose.choice([f"<{name}>", f'"{name}"'])
            lines += [f"#if __has_include({spelt})", f"#include {spelt}", "#endif"]
        return "\n".join([*lines, "#endif", ""])

    def source():
        unused = choose.choice(["", "static int unused;\n"])
        return f"{body('x.c')}#include <p.h>\n{unused}int f(int x) {{ return x * V; }}\n"

    def search_path():
        picked = choose.sample(["a", "$PWD/b", "c", "a/sub", "."], choose.randrange(1, 4))
        return " ".join(f"{choose.choice(['-I', '-isystem', '-iquote'])} {f}" for f in picked)

    files = {"x.c": source(), "z/p.h": v(0)}
    checkouts = [project(files), project(files, "another_name")]
    settings = {"compiler": "gcc", "path": search_path(), "flags": "-DD=1", "listing": "-MD"}
    variables, outcomes = {}, []
    for _ in range(120):
        header = choose.choice(folders) + choose.choice(names[:2])
        match choose.randrange(12):
            case 0 | 1 | 2 | 3:
                edit = {header: choose.choice([None, body(header), body(header)])}
            case 4:
                edit = {"x.c": source()}
            case 5:
                edit, settings["path"] = {}, search_path()
            case 6:
                flags = ["-DD=1", "-DD=2", "-DD=1 -O2", "-DD=1 -Wall", "-DD=1 -Wall -Werror"]
                edit, settings["flags"] = {}, choose.choice(flags)
            case 7:
                name = choose.choice(["CPATH", "C_INCLUDE_PATH", "LC_ALL"])
                values = ["C", "C.UTF-8"] if name == "LC_ALL" else ["", "a", "c:b", ":c"]
                edit, variables[name] = {}, choose.choice(values)
            case 8:
                edit, settings["compiler"] = {}, choose.choice(["gcc", "gcc", "clang", "g++"])
            case 9:
                edit, settings["listing"] = {}, choose.choice(["", "-MD", "-MMD"])
            case _:
                edit = {}
        for folder in checkouts:
            write(folder, edit)
        command = "{compiler} {path} -idirafter z {flags} {listing} -c x.c".format(**settings)
        for folder in choose.sample(checkouts, 2):
            outcomes.append(assert_is_stocks(alone, command, folder, **variables).outcome)
    assert len(outcomes) / 2 < outcomes.count("local_hit") < len(outcomes) - 40


def test_nvcc_notices_the_headers_of_every_pass_and_its_variables(alone, project):
    source = """
        #if __CUDA_ARCH__ >= 900
        #include "new.h"
        #elif defined(__CUDA_ARCH__)
        #include "old.h"
        #else
        #include <host.h>
        #endif
        __global__ void k(int* p) { *p = V + W; }
        int host() { return V; }
    """
    folder = project({"k.cu": source, "new.h": v(1), "old.h": v(2), "b/host.h": v(3)})
    targets = "-gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90"
    command, flags = f"$NVCC -c k.cu -Ia -Ib {targets}", {"NVCC_APPEND_FLAGS": "-DW=1"}

    def outcome():
        return alone.call(command, folder, **flags).outcome

    assert [outcome(), outcome()] == ["fallback", "local_hit"]
    for change in ({"new.h": v(4)}, {"old.h": v(5)}, {"a/host.h": v(6)}):
        write(folder, change)
        assert [outcome(), outcome()] == ["fallback", "local_hit"], change
    for change in ({"NVCC_APPEND_FLAGS": "-DW=2"}, {"NVCC_CCBIN": "clang++"}):
        flags |= change
        assert [outcome(), outcome()] == ["fallback", "local_hit"], change
    write(folder, {"new.h": v(7)})
    assert outcome() == "fallback"
    assert alone.call(command, folder, **flags, PTXAS_FLAGS="-O0").reason == CcReason.VARIABLE


def build_library(folder, path, source, flags=""):
    write(folder, {"v.c": source, path: None})
    if path.endswith(".a"):
        stock("gcc -fPIC -c v.c", folder)
        assert stock(f"ar rcs {path} v.o", folder).status == 0
    else:
        assert stock(f"gcc -fPIC -shared v.c -o {path} {flags}", folder).status == 0


@pytest.mark.parametrize(
    ("flags", "libraries"),
    [
        ("-shared -lv", ["b/libv.a", "b/libv.a", "b/libv.so", "a/libv.a"]),
        ("-lv", ["b/libv.a", "b/libv.a", "a/libv.a"]),
        ("-l:sub/libv.a", ["b/sub/libv.a", "a/sub/libv.a"]),
        ("-Lscripts -lscript", ["b/libv.a", "a/libv.a", "libv.a", "scripts/libv.a"]),
    ],
)
def test_a_library_that_changes_or_is_shadowed_is_linked_again(alone, project, flags, libraries):
    main = "int v(void); int main() { return v(); }"
    folder = project({"x.c": main, "scripts/libscript.a": "INPUT(libv.a)"})
    for number, library in enumerate(libraries):
        build_library(folder, library, f"int v(void) {{ return {number}; }}")
        command = f"gcc x.c -o x.o -La -Lb {flags}"
        outcomes = [assert_is_stocks(alone, command, folder).outcome for _ in range(2)]
        assert outcomes == ["fallback", "local_hit"], library


def test_a_program_fails_to_link_when_a_library_of_its_library_is_not_found(alone, project):
    folder = project({"x.c": "int v(void); int main() { return v(); }"})
    build_library(folder, "far/libw.so", "int w(void) { return 1; }")
    build_library(folder, "libv.so", "int w(void); int v(void) { return w(); }", "-Lfar -lw")
    for path, status in ((f"{folder}/far", 0), ("", 1)):
        called = alone.call("gcc x.c -o x -L. -lv", folder, LD_LIBRARY_PATH=path)
        assert (called.status, called.outcome) == (status, "fallback")


def test_a_compiler_or_an_assembler_that_is_swapped_is_another(alone, project):
    folder = project({"x.c": "int v;", "bin/keep": ""})
    path = f"{folder}/bin:{alone.environment['PATH']}"
    assembler = Path(shutil.copy(shutil.which("as"), folder / "bin/as"))

    def outcome():
        return alone.call("gcc -c x.c", folder, PATH=path).outcome

    assert [outcome(), outcome()] == ["fallback", "local_hit"]
    assembler.write_bytes(assembler.read_bytes() + b"rebuilt")
    assert [outcome(), outcome()] == ["fallback", "local_hit"]
    assembler.write_text(f'#!/bin/sh\nexec {shutil.which("as")} --defsym v=1 "$@"\n')
    assert alone.call("gcc -c x.c", folder, PATH=path).reason == CcReason.UNKNOWN_COMPILER


def test_a_header_that_is_named_by_its_whole_path_does_not_move_with_the_checkout(alone, project):
    first = project({"v.h": v(1)})
    write(first, {"x.c": f'#include "{first}/v.h"\n' + USES_V})
    second = Path(shutil.copytree(first, f"{first}-copy"))
    assert_is_stocks(alone, "gcc -MD -c $PWD/x.c", first)
    write(first, {"v.h": v(2)})
    assert_is_stocks(alone, "gcc -MD -c $PWD/x.c", second)


def test_a_system_header_by_a_relative_path_is_listed_in_this_checkout(alone, project):
    deep = "/".join("abcdefghijklmnopqrstuvwxyz" * 2)
    files = {f"{deep}/x.c": "#include <v.h>\n" + USES_V, "sys/v.h": v(1)}
    command = f"gcc -MD -isystem {'../' * 52}sys -c x.c"
    calls = [assert_is_stocks(alone, command, project(files) / deep) for _ in range(2)]
    assert calls[1].outcome == "local_hit"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("const char* t = __TIME__;", CcReason.CLOCK),
        ("const char* t = __TIMESTAMP__;", CcReason.CLOCK),
        ('__asm__(".incbin \\"x.c\\"");', CcReason.UNTRACKED_INPUT),
        ("#define H <o.h>\n" + HAS.format("__has_include(H)"), CcReason.UNTRACKED_INPUT),
        ("#define HAVE(h) __has_include(h)\n", CcReason.UNTRACKED_INPUT),
        ("#define HAS_INCLUDE(h) __has_include(<h>)\n", CcReason.UNTRACKED_INPUT),
    ],
)
def test_what_cannot_be_tracked_is_compiled_every_time(alone, project, source, reason):
    folder = project({"x.c": '#include "h.h"\n', "h.h": source})
    for _ in range(2):
        called = alone.call("gcc -c x.c", folder)
        assert (called.status, called.outcome, called.reason) == (0, "fallback", reason)
        (folder / "x.o").unlink()


@pytest.mark.parametrize(
    "change",
    [{"1/v.h": v(2)}, {"current": Path("2")}, {"v.h": v(2)}, {"o.h": None}, {"x.c": "int v;"}],
)
def test_a_compile_during_which_an_input_changed_is_not_stored(alone, project, change):
    source = '#include "v.h"\n#if __has_include("o.h")\n#endif\n' + USES_V + SLOW
    files = {"x.c": source, "1/v.h": v(1), "2/v.h": v(2), "o.h": ""}
    folder = project(files | {"current": Path("1"), "inc": Path("current")})
    process = alone.start("gcc -Iinc -c x.c", folder)
    (compiler := child_of(process, "cc1")).suspend()
    time.sleep(0.02)  # a tick of the clock that stamps files
    write(folder, change)
    compiler.resume()
    assert finish(process).status == 0
    assert wait_until(lambda: alone.compiles)[0]["reason"] == CcReason.FILE_CHANGED


def test_a_precompiled_header_counts_by_its_content(alone, project):
    header = '#define HAS_O __has_include("o.h")\n' + v(1)
    folder = project({"p.h": header, "e.c": "", "x.c": HAS.format("HAS_O") + "int w = V;"})
    precompile, use = (
        "gcc -x c-header -include $PWD/p.h -c e.c -o p.h.gch",
        "gcc -include p.h -c x.c",
    )

    def outcomes(command):
        return [assert_is_stocks(alone, command, folder).outcome for _ in range(2)]

    assert [alone.call(precompile, folder).outcome for _ in range(2)] == ["fallback", "local_hit"]
    assert outcomes(use) == ["fallback", "local_hit"]
    write(folder, {"o.h": ""})
    assert outcomes(use) == ["fallback", "local_hit"]
    write(folder, {"p.h": v(2)})
    assert outcomes(use) == ["local_hit"] * 2  # gcc too goes by the old one
    alone.call(precompile, folder)
    assert outcomes(use) == ["fallback", "local_hit"]
    write(folder, {"p.h": v(3)})
    stock(precompile, folder)
    assert assert_is_stocks(alone, use, folder).reason == CcReason.UNTRACKED_INPUT
