"""The kinds of call that ccache's suites try: each leaves the files that stock leaves."""

import os

import pytest

from cukiln_compilers.cc import CcReason
from tests.support.local_caches import entry_files
from tests.support.with_cc import stock, write

FILES = {
    "x.c": '#include "v.h"\n#include "empty.h"\nstatic int unused;\nint f(void) { return V; }\n',
    "v.h": "#ifndef V\n#define V $N\n#endif\n",
    "empty.h": "",
    "empty.c": "",
    "bare": "int bare;\n",
    "two.dots.c": "int dots;\n",
    "x.i": "int preprocessed;\n",
    "moved.c": '#line 7 "/nowhere/else.c"\nstatic int unused;\n',
    "dated.c": "const char* day = __DATE__;\n",
    "ignored.txt": "fun:f\n",
    "overlay.yaml": "{'version': 0, 'roots': []}\n",
}
CACHED = [
    "gcc -c empty.c",
    "gcc -c two.dots.c",
    "gcc -xc -c bare",
    "gcc -x c++ -x none -c x.c -oother.o",
    "gcc -c moved.c -Wall",
    "gcc -c x.c -Wall -Wno-unused-variable",
    "gcc -c x.c -Wno-unused-variable -Wall",
    "gcc -c x.c -Wp,-DV=3,-UW",
    "gcc -c x.c -march=native",
    "clang -c x.c -march=native",
    "gcc -c x.c -finput-charset=latin1",
    "gcc -c x.c -Wall -fdiagnostics-color=always",
    "gcc -c x.c -g -gz -fdebug-prefix-map=$PWD=/own",
    "gcc -c x.c -fsanitize=address",
    "gcc -c x.c -MMD -o other.name.o",
]
NOT_CACHED = {
    CcReason.NOT_ONE_COMPILE: ["gcc -c x.i", "gcc -S x.c", "gcc -fsyntax-only x.c", "gcc -c bare"],
    CcReason.CLOCK: ["env SOURCE_DATE_EPOCH=1 gcc -c dated.c"],
    CcReason.VARIABLE: ["env DEPENDENCIES_OUTPUT=x.d gcc -c x.c"],
    CcReason.UNUSUAL_FILE: ["gcc -c x.c -o ."],
    CcReason.UNKNOWN_FLAG: [
        "gcc -c x.c -Wp,-MD,x.d",
        "gcc -c x.c -fstack-usage",
        "gcc -c x.c -frecord-gcc-switches",
        "gcc -c x.c -finput-charset=UTF-16",
        "gcc -c x.c -L",
        "gcc x.c -o x -Wl,-rpath,/opt -nostdlib",
        "clang -c x.c --serialize-diagnostics x.dia",
        "clang -c x.c -fsanitize=address -fsanitize-ignorelist=ignored.txt",
        "clang -c x.c -ivfsoverlay overlay.yaml",
        "clang -c x.c -fmodule-file=x.pcm",
        "clang -c x.c -fthinlto-index=x.bc",
        "clang -c x.c -g -fdebug-compilation-dir=there",
        "clang -c x.c -arch x86_64 -arch arm64",
        "$NVCC -cubin -x cu x.c -odir .",
    ],
}


def take_outputs(folder):
    made = {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in FILES}
    write(folder, dict.fromkeys(made))
    return made


def calls_that_equal_stocks(machine, command, folder):
    expected, calls = (stock(command, folder).said, take_outputs(folder)), []
    for _ in range(2):
        calls.append(machine.call(command, folder))
        assert (calls[-1].said, take_outputs(folder)) == expected, command
    return calls


def test_those_that_are_cached(alone, project):
    folder = project(FILES)
    for command in CACHED:
        calls = calls_that_equal_stocks(alone, command, folder)
        assert [each.outcome for each in calls] == ["fallback", "local_hit"], command


@pytest.mark.parametrize("reason", NOT_CACHED)
def test_those_that_are_left_to_the_compiler(alone, project, reason):
    folder = project(FILES)
    for command in NOT_CACHED[reason]:
        calls = calls_that_equal_stocks(alone, command, folder)
        assert [each.reason for each in calls] == [reason] * 2, command


def test_an_output_with_a_second_link_is_left_to_the_compiler(alone, project):
    folder = project(FILES)
    alone.call("gcc -MD -c x.c", folder)
    (folder / "x.d").write_text("old")
    os.link(folder / "x.d", folder / "second.d")
    assert alone.call("gcc -MD -c x.c", folder).reason == CcReason.UNUSUAL_FILE
    assert "v.h" in (folder / "second.d").read_text()


@pytest.mark.parametrize(("name", "mode"), [("x.d", 0o444), ("a", 0o000)])
def test_a_permission_that_fails_the_compiler_fails_a_hit(alone, project, name, mode):
    folder = project(FILES | {"a/keep": "", "y.c": "#include <limits.h>\nint y = $N;"})
    # Without its capabilities, root too obeys a file's mode.
    command = "setpriv --bounding-set=-all " * (not os.geteuid()) + "gcc -Ia -MD -c y.c -o x.o"
    assert [alone.call(command, folder).outcome for _ in range(2)] == ["fallback", "local_hit"]
    (folder / name).chmod(mode)
    expected = stock(command, folder)
    assert expected.status and alone.call(command, folder).said == expected.said
    (folder / name).chmod(0o755)


def test_one_callers_limits_do_not_bind_the_others(alone, project):
    folder = project(FILES)
    assert alone.call("prlimit --nofile=12 gcc -c empty.c", folder).status == 0
    assert [alone.call("gcc -c x.c", folder).outcome for _ in range(2)][1] == "local_hit"


def test_a_damaged_entry_is_compiled_again(alone, project):
    folder = project(FILES)
    alone.call("gcc -c x.c", folder)
    expected = take_outputs(folder)
    [entry] = entry_files(alone.environment["CUKILN_CACHE_DIR"])
    entry.write_bytes(entry.read_bytes()[:-9] + b"123456789")
    assert alone.call("gcc -c x.c", folder).outcome == "fallback"
    assert take_outputs(folder) == expected


def test_a_large_source_is_cached_like_any_other(alone, project):
    files = {"x.c": "int x = $N;\n" + "// filler\n" * (1 << 20)}
    calls = [alone.call("gcc -c x.c", project(files)) for _ in range(2)]
    assert [(each.outcome, each.reason) for each in calls] == [
        ("fallback", "no server"),
        ("local_hit", None),
    ]
    changed = project({"x.c": files["x.c"] + "int y;"})
    assert alone.call("gcc -c x.c", changed).outcome == "fallback"
