"""Edits anything that a Triton kernel can reach. Only the Triton tests' programs can import it."""

import contextlib
import linecache
import os
import random
import runpy
import sys
from pathlib import Path
from unittest import mock

import triton
import triton.language as tl
from triton.compiler import ASTSource

LIBRARY = """{library_lines}import collections, enum, math, types
import triton, triton.language as tl
OFFSET = tl.constexpr({library_constant})
PLAIN = {plain_constant}
TABLE = {{"a": [1, {table_item}]}}
inner = types.ModuleType("inner")
inner.DEPTH = tl.constexpr({nested_constant})
Pair = collections.namedtuple("Pair", "{fields}")
PAIR = Pair(3, {pair_item})
class Settings:
    SCALE = {class_attribute}
class Kind(enum.Enum):
    A = {enum_value}

@triton.constexpr_function
def doubled(n, by={python_default}):
    return n * by {python_operator} PLAIN

@triton.constexpr_function
def computed(n):
    return doubled(n) + sum(TABLE["a"]) + int(math.{math_function}(2.5)) + inner.DEPTH.value

@triton.jit
def deep(t):
    return t {deep_operator} OFFSET

@triton.jit
def shift(t, by: tl.constexpr = {default}):
{indent}return deep(t) + by

@triton.jit
def negate(t, by: tl.constexpr = 0):
    return -t
negate.EXTRA = {function_attribute}
shift.noinline = {noinline}
"""
KERNEL = """{kernel_lines}import triton, triton.language as tl
from triton.language.extra import libdevice
import edited_library as library
from edited_library import {imported} as step
VALUE = tl.constexpr({constant})
SHAPE = tl.constexpr(({tile}, 2))
DTYPE = tl.{dtype}
late = tl.constexpr({read_before_assignment})
unary = {unary}
{shadow}
def make(captured):
    @triton.jit{repr}
    def {name}(x, n, N: tl.constexpr, HELPER: tl.constexpr):
        at = tl.arange(0, SHAPE[0])  {comment}
        t = tl.load(x + at).to(DTYPE).to(tl.float32)
        if N == 77:
            late = 5
        t = unary(t) * VALUE + captured + n + N + late + min(n, {literal}) + library.PAIR.first
        t += library.OFFSET + library.inner.DEPTH + library.computed(2) + library.PLAIN
        square = tl.load(x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
        product = tl.sum(tl.sum(tl.dot(square, square), 0), 0)
        tl.store(x, HELPER(step(tl.sum(tl.sqrt(t), 0))) + product{extra})
    return {name}
kernel = make(tl.constexpr({closure}))
helper = library.{helper}
"""
CHOICES = {
    "library_lines": ["", "\n\n"],
    "library_constant": ["1", "2", "1.0"],
    "plain_constant": ["1", "3"],
    "table_item": ["2", "5"],
    "nested_constant": ["1", "6"],
    "fields": ["first second", "second first"],
    "pair_item": ["4", "8"],
    "python_default": ["2", "3"],
    "python_operator": ["+", "-"],
    "math_function": ["floor", "ceil"],
    "deep_operator": ["+", "-"],
    "noinline": ["False", "True"],
    "default": ["1", "5"],
    "indent": ["    ", "\t"],
    "kernel_lines": ["", "\n"],
    "imported": ["shift", "negate"],
    "constant": ["0.0", "-0.0", "1", "1.0", "True", "float('inf')"],
    "tile": ["16", "32"],
    "dtype": ["float32", "float16", "bfloat16"],
    "read_before_assignment": ["1", "2"],
    "unary": ["tl.exp", "tl.sin", "libdevice.tanh"],
    "shadow": ["", "min = tl.maximum"],
    "repr": ["", "(repr=lambda _: 'renamed')", "(repr=lambda _: 'named_again')"],
    "name": ["first", "second"],
    "comment": ["", "# a comment"],
    "literal": ["3", "8"],
    "closure": ["1", "2"],
    "helper": ["shift", "negate", "deep"],
    "argument": [1, 2, 2.0, True],
    "type": ["i32", "i64"],
    "alignment": [None, 16],
    "num_warps": [4, 8],
    "precision": [None, "ieee"],
    "patch": [None, "swapped", "standard function", "default", "in place"],
}
# No key can hold what these read, so they must go by the IR. Each has two values to read.
UNPROVEN = {
    "class_attribute": " + library.Settings.SCALE",
    "enum_value": " + library.Kind.A.value",
    "function_attribute": " + library.negate.EXTRA",
    "plain_constant": " + getattr(library, 'PLAIN')",
}


def edits(seed):
    """Changes each choice in a random order, now and then going back to an earlier state."""
    chance = random.Random(seed)
    state = {name: chance.choice(options) for name, options in CHOICES.items()}
    states = [state | dict.fromkeys(UNPROVEN, "1") | {"extra": ""}]
    for name in chance.sample([*CHOICES], len(CHOICES)):
        others = [each for each in CHOICES[name] if repr(each) != repr(states[-1][name])]
        if name == "patch":  # undoing another patch would make cuKiln look again in any case
            others = [step for each in CHOICES[name][1:] for step in (None, each)]
        elif name != "constant":  # some of whose values are equal for Python
            others = [chance.choice(others)]
        for other in others:
            states.append(states[-1] | {name: other})
        if chance.random() < 0.2:
            states.append(chance.choice(states))
    for name, extra in UNPROVEN.items():
        states += (states[-1] | {"extra": extra, name: value} for value in ("7", "9"))
    return states


@contextlib.contextmanager
def applied(state, folder):
    """Gives a function that makes a new source each time, and the options."""
    for name, text in (("edited_library", LIBRARY), ("edited", KERNEL)):
        # A key may hold a file's size and time, so neither may give the edit away.
        (path := Path(folder, f"{name}.py")).write_text(text.format(**state).ljust(4000, "#"))
        os.utime(path, (1, 1))
    linecache.clearcache()

    def source():
        sys.modules["edited_library"] = library = type(sys)("edited_library")
        path = Path(folder, "edited_library.py")
        exec(compile(path.read_text(), str(path), "exec"), vars(library))
        module = runpy.run_path(str(Path(folder, "edited.py")))
        signature = {"x": "*fp32", "n": state["type"], "N": "constexpr", "HELPER": "constexpr"}
        constants = {"N": state["argument"], "HELPER": module["helper"]}
        attributes = {(0,): [["tt.divisibility", 16]]} if state["alignment"] else {}
        return ASTSource(module["kernel"], signature, constants, attributes)

    only_in_python = mock.patch.object(triton.knobs, "propagate_env", False)
    with _patch(state["patch"]), only_in_python, triton.knobs.language.scope():
        triton.knobs.language.fp32_default = state["precision"]
        yield source, {"num_warps": state["num_warps"]}


def _patch(name):
    """Each puts one part of Triton's own language in the place of another."""
    if name == "swapped":
        return mock.patch.object(tl, "sqrt", tl.cos)
    if name == "standard function":
        return mock.patch.object(tl.standard, "_sum_combine", tl.standard._elementwise_max)
    if name == "default":
        load = tl.load.__wrapped__
        is_volatile = tuple(True if each is False else each for each in load.__defaults__)
        return _assigned(load, "__defaults__", is_volatile)
    if name == "in place":
        combine = tl.standard._sum_combine
        return _assigned(combine, "_src", combine.src.replace("+", "*"))
    return contextlib.nullcontext()


@contextlib.contextmanager
def _assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
