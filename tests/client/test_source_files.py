"""Files as people save them give what stock cuda-tile gives."""

import linecache
import os
from pathlib import Path

import pytest

import cukiln
from cukiln_compilers.cutile import CutileReason
from cukiln_compilers.cutile.adapter import definitions
from tests.support import programs
from tests.support.kernels import (
    HEADER,
    export,
    filling,
    load,
    new_number,
    remapped_names,
    signature,
    stock,
)

CLEAN = (
    HEADER
    + """
def moitié(größe):  # déjà vu
    return größe / 2

if True:
    @ct.kernel
    def kernel(x):
        \"\"\"Première ligne.
Pas d'indentation ici.\"\"\"
        ct.assert_(ct.bid(0) < 9, "trop élevé"); value = (moitié(7) +
  1)
        ct.store(x, (0,), ct.full((16,), value, ct.float32))
"""
)
FORMS = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "tabs": CLEAN.replace("    ", "\t").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "no final newline": CLEAN.rstrip().encode(),
    "trailing spaces": CLEAN.replace("2\n", "2   \n").encode(),
    "form feed and line separator": CLEAN.replace("déjà vu", "\f \u2028").encode(),
    "encoding line": (
        "# -*- coding: latin-1 -*-" + CLEAN.replace(HEADER, "\n" + HEADER[:-1])
    ).encode("latin-1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_gives_stocks_cubin(client, write, form):
    kernel = write(FORMS[form], "mes noyaux é/noyau été 1.py").kernel
    result = client.compile(kernel, signature(), "sm_90")
    assert (result.route, result.cubin) == ("source", stock(kernel))

    no_lines = cukiln.CompileOptions().debug_info("none")
    clean = stock(write(FORMS["clean"]).kernel, debug_info="none")
    assert client.compile(kernel, signature(), "sm_90", no_lines).cubin == clean


@pytest.mark.parametrize("cell", ["<ipython-input-3-5f0c>", "/no/such/ipykernel_77/123456.py"])
def test_a_notebook_cell_gives_stocks_cubin(client, monkeypatch, cell):
    # As IPython does it: the text is in linecache alone, with no time stamp.
    monkeypatch.setitem(linecache.cache, cell, (len(CLEAN), None, CLEAN.splitlines(True), cell))
    names = {"__name__": "__main__"}
    exec(compile(CLEAN, cell, "exec"), names)
    result = client.compile(names["kernel"], signature(), "sm_90")
    with remapped_names(renamed=lambda path: path.replace("-input-3-", "-input-")):
        assert (result.route, result.cubin) == ("source", export(names["kernel"]))


@pytest.fixture
def compile_anew(online, monkeypatch):
    """Compiles a module with a new client of one cache. Gives how many defs that had to parse."""
    parsed, outline_of = [], definitions.outline_of
    monkeypatch.setattr(definitions, "outline_of", lambda *a: parsed.append(1) or outline_of(*a))

    def run(module, reason=None):
        parsed.clear()
        with cukiln.Client() as client:
            result = client.compile(module.kernel, signature(), "sm_90")
        assert (result.reason, result.cubin) == (reason, stock(module.kernel))
        return len(parsed)

    return run


def test_a_remembered_file_hides_no_edit_and_no_value(compile_anew, tmp_path):
    path = tmp_path / "kernels.py"
    source = filling("f()", f"A, B = {new_number()}, {new_number()}\ndef f():\n    return A")
    assert [compile_anew(load(path, source)), compile_anew(load(path))] == [2, 0]
    (module := load(path)).A = new_number()
    assert compile_anew(module) == 0

    before = path.stat()
    module = load(path, source.replace("return A", "return B"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    linecache.clearcache()  # as in a new process
    assert compile_anew(module) == 2


def test_a_remembered_file_still_has_its_static_expressions_checked(compile_anew, tmp_path):
    module = load(tmp_path / "kernels.py", filling("ct.static_eval(f(3, 4))", "f = max"))
    assert compile_anew(module) == 1
    (module := load(module.__file__)).f = pow
    assert compile_anew(module, CutileReason.IMPURE_STATIC) == 0


def test_a_damaged_memo_is_a_miss(compile_anew, tmp_path):
    path = load(tmp_path / "kernels.py", filling("N", f"N = {new_number()}")).__file__
    compile_anew(load(path))
    files = filter(Path.is_file, Path(os.environ["CUKILN_CACHE_DIR"]).rglob("*"))
    [record] = (file for file in files if b'"free_names":["N"' in file.read_bytes())
    record.write_bytes(record.read_bytes().replace(b'"N"', b'"M"'))
    assert [compile_anew(load(path)), compile_anew(load(path))] == [1, 0]


def test_a_local_hit_in_a_new_process_imports_no_parser(compile_anew, tmp_path):
    compile_anew(module := load(tmp_path / "kernels.py", filling()))
    code = programs.compiling(module.__file__) + "print(json.dumps([*sys.modules]))"
    result, modules = programs.reports(programs.start(code))
    adapter = [name for name in modules if name.startswith("cukiln_compilers.cutile.adapter")]
    assert (result["outcome"], definitions.__name__ in adapter) == ("local_hit", False)
    assert len(adapter) <= 10
