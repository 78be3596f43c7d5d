"""Files as people save them give what stock cuda-tile gives."""

import linecache

import pytest

import cukiln
from tests.support.kernels import HEADER, export, signature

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
    assert (result.route, result.cubin) == ("source", export(kernel))

    no_lines = cukiln.CompileOptions().debug_info("none")
    clean = export(write(FORMS["clean"]).kernel, debug_info="none")
    assert client.compile(kernel, signature(), "sm_90", no_lines).cubin == clean


@pytest.mark.parametrize("cell", ["<ipython-input-3-5f0c>", "/no/such/ipykernel_77/123456.py"])
def test_a_notebook_cell_gives_stocks_cubin(client, monkeypatch, cell):
    # As IPython does it: the text is in linecache alone, with no time stamp.
    monkeypatch.setitem(linecache.cache, cell, (len(CLEAN), None, CLEAN.splitlines(True), cell))
    names = {"__name__": "__main__"}
    exec(compile(CLEAN, cell, "exec"), names)
    result = client.compile(names["kernel"], signature(), "sm_90")
    assert (result.route, result.cubin) == ("source", export(names["kernel"]))
