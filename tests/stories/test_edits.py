"""Edits anything that a kernel can reach, and compares every answer with a direct compile."""

import linecache
import random
import sys

import pytest

from cukiln import CompileOptions
from tests.support.kernels import array, bytecode, load, signature, stock

LIBRARY = """{library_lines}import enum
import cuda.tile as ct
OFFSET = {library_constant}
class Kind(enum.Enum):
    A = {enum_value}
    B = 9
class Settings:
    SCALE = {class_attribute}
def deep(t):
    return t {deep_operator} OFFSET
{decorator}
def shift(t, by={default}, *, times={keyword_default}):
{indent}return deep(t) + by * times
def negate(t):
    return -t
"""
KERNEL = """{kernel_lines}import cuda.tile as ct
import numpy as np
import edited_library as library
from edited_library import {imported} as step
VALUE = {constant}
SHAPE = ({tile},)
TABLE = (1, ({nested}, 3))
STEPS = [{list_item}, 2]
DTYPE = {dtype}
PADDING = ct.PaddingMode.{padding}
unary = ct.{unary}
{shadow}
def make(captured):
    @ct.kernel({hints})
    def {name}(x: {annotation}, n: ct.Constant):
        t = ct.load(x, (ct.bid(0),), SHAPE, padding_mode=PADDING).astype(DTYPE)  {comment}
        for s in ct.static_iter(STEPS):
            t = t * s
        t = unary(step(t)) * VALUE + TABLE[1][0] + captured + n + min(x.shape[0], {literal})
        t = t * library.Settings.SCALE + library.Kind.A.value + library.OFFSET{extra}
        ct.store(x, (ct.bid(0),), t.astype(x.dtype))
    return {name}
kernel = make({closure})
"""
CHOICES = {
    "library_lines": ["", "\n\n"],
    "library_constant": ["1", "2", "1.0"],
    "enum_value": ["1", "4"],
    "class_attribute": ["2", "3", "True"],
    "deep_operator": ["+", "-"],
    "decorator": ["", "@ct.function"],
    "default": ["1", "5"],
    "keyword_default": ["1", "7"],
    "indent": ["    ", "\t"],
    "kernel_lines": ["", "\n"],
    "imported": ["shift", "negate"],
    "constant": ["0.0", "-0.0", "1", "1.0", "float('nan')", "np.inf", "np.float32(2)"],
    "tile": ["16", "32"],
    "nested": ["2", "6"],
    "list_item": ["3", "4"],
    "dtype": ["ct.float32", "ct.float16", "np.float64"],
    "padding": ["ZERO", "NAN"],
    "unary": ["exp", "sin"],
    "shadow": ["", "min = max"],
    "hints": ["", "occupancy=2", "opt_level=1", "num_ctas=ct.ByTarget(sm_90=2)"],
    "name": ["first", "second"],
    "annotation": ["ct.Array", "ct.IndexedWithInt64[ct.Array]"],
    "comment": ["", "# a comment"],
    "literal": ["3", "8"],
    "extra": ["", " + ct.static_eval(len(str(STEPS)) + STEPS[0])"],
    "closure": ["1", "2"],
    "argument": [1, 2, 2.0, True],
    "alignment": [1, 16],
    "debug_info": ["line", "none", "full"],
}


def edits(seed):
    """Changes each choice once, in a random order, now and then going back to an earlier state."""
    generator = random.Random(seed)
    states = [{name: generator.choice(options) for name, options in CHOICES.items()}]
    for name in generator.sample(list(CHOICES), len(CHOICES)):
        current = states[-1]
        others = [option for option in CHOICES[name] if repr(option) != repr(current[name])]
        states.append(current | {name: generator.choice(others)})
        if generator.random() < 0.2:
            states.append(generator.choice(states))
    return states


def apply(state, folder, monkeypatch):
    linecache.clearcache()
    library = load(folder / "edited_library.py", LIBRARY.format(**state).encode())
    monkeypatch.setitem(sys.modules, "edited_library", library)
    kernel = load(folder / "edited.py", KERNEL.format(**state).encode()).kernel
    index_dtype = kernel._annotated_function.parameter_annotations[0].array
    wide = {"index_dtype": index_dtype.index_dtype} if index_dtype else {}
    x = array(base_addr_divisible_by=state["alignment"], **wide)
    return kernel, signature(x, state["argument"])


def test_no_edit_gets_a_stale_cubin(client, tmp_path, monkeypatch):
    outcomes = set()
    for state in edits(seed=1):
        kernel, chosen = apply(state, tmp_path, monkeypatch)
        options = CompileOptions().debug_info(state["debug_info"])
        result = client.compile(kernel, chosen, "sm_90", options)
        assert result.cubin == stock(kernel, chosen, state["debug_info"]), state
        outcomes.add((result.route, result.outcome))
    assert {("source", "compiled"), ("source", "local_hit"), ("bytecode", "compiled")} <= outcomes


@pytest.mark.parametrize("seed", range(2, 10))
def test_a_source_key_decides_the_bytecode(tmp_path, monkeypatch, seed):
    """Many more edits, with no assembler: a worker makes stock's bytecode of each request."""
    import json

    from cukiln_compilers.cutile.adapter.rebuild import compile_source
    from cukiln_compilers.cutile.request import SourceRequest
    from cukiln_core.errors import CannotCache
    from cukiln_core.mode import Optimized, with_debug_info
    from cukiln_core.requests import key_of
    from tests.support.requests import source_request

    by_key = {}
    for state in edits(seed):
        kernel, chosen = apply(state | {"extra": ""}, tmp_path, monkeypatch)
        mode = with_debug_info(Optimized(3, True), state["debug_info"])
        try:
            request = source_request(kernel, chosen, mode=mode)
        except CannotCache:
            assert state["constant"] == "np.float32(2)"
            continue
        expected = bytecode(kernel, chosen, state["debug_info"])
        received = SourceRequest.from_json(json.loads(json.dumps(request.to_json())))
        assert compile_source(received)[0].bytecode == expected, state
        assert by_key.setdefault(key_of(request), expected) == expected
    assert by_key
