"""The guess at a kernel's next request, beside the request that its real capture gives."""

import pytest

from cukiln_compilers.compiler import Change
from cukiln_compilers.cutile.compiler import FRONTEND
from cukiln_core.mode import Debug, Optimized
from cukiln_core.requests import key_of
from tests.support.kernels import array, load, signature
from tests.support.requests import ANY_TOOLCHAIN, source_request

pytestmark = pytest.mark.quick

SOURCE = """
import enum
import cuda.tile as ct

class Settings:
    SCALE = 2
    OTHER = 5

class Kind(enum.Enum):
    LOW = 1
    HIGH = 2

TILE = 16

@ct.kernel
def above(x, size: ct.Constant[int]):
    ct.store(x, (0,), ct.full((TILE,), Settings.SCALE + Settings.OTHER, ct.float32))

def inner(value):
    return value + 1

def helper(value):
    return inner(value) * Settings.SCALE

def unused(value):
    return value if Kind.LOW == Kind.HIGH else 0

@ct.kernel
def first(x, size: ct.Constant[int]):
    ct.store(x, (0,), ct.full((TILE,), helper(size), ct.float32))

def another(value):
    return value

@ct.kernel
def second(x, size: ct.Constant[int]):
    ct.store(x, (0,), ct.full((size,), another(helper(1)) + inner(2), ct.float32))

@ct.kernel
def unrelated(x, size: ct.Constant[int]):
    ct.store(x, (0,), ct.zeros((size,), ct.float32))
"""
USED = [("first", 16), ("first", 32), ("second", 16), ("above", 16), ("unrelated", 16)]
EDITS = {
    "a helper's text": ("value + 1", "value + 2"),
    "a helper grows": ("    return value + 1", "    value += 1\n    return value"),
    "a helper calls one less": ("inner(value) * ", "value * "),
    "a helper calls one more": ("inner(value) * ", "unused(inner(value)) * "),
    "a helper's parameters": ("def inner(value)", "def inner(value, spare=3)"),
    "a constant": ("TILE = 16", "TILE = 64"),
    "an attribute": ("SCALE = 2", "SCALE = 2.5"),
    "lines are added at the top": ("import enum", "import enum\n\n\n"),
    "the kernel itself": ("helper(size)", "helper(\n        size + 1\n    )"),
}


def requests(path, source=SOURCE, used=USED, **settings):
    module = load(path, source)
    return [
        source_request(getattr(module, name), signature(array(), size), **settings)
        for name, size in used
    ]


def guesses(old, new, is_in_place=True):
    change = Change(old[0], new[0], is_in_place)
    return [FRONTEND.with_change(request, change) for request in old]


def keys(each):
    return [*map(key_of, each)]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_carried_to_the_other_kernels(tmp_path, edit):
    old = requests(tmp_path / "k.py")
    new = requests(tmp_path / "k.py", SOURCE.replace(*EDITS[edit]))
    assert keys(guesses(old, new)) == keys(new) != keys(old)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": Debug()},
        {"mode": Optimized(1, False)},
        {"toolchain": ANY_TOOLCHAIN._replace(compilers={"frontend": "2", "assembler": "b" * 64})},
    ],
    ids=["debug", "no lines", "toolchain"],
)
def test_so_is_another_mode_or_toolchain(tmp_path, settings):
    old, new = requests(tmp_path / "k.py"), requests(tmp_path / "k.py", **settings)
    assert keys(guesses(old, new)) == keys(new) != keys(old)


def test_a_changed_argument_is_carried_only_if_it_took_the_old_ones_place(tmp_path):
    old = requests(tmp_path / "k.py")
    new = requests(tmp_path / "k.py", used=[(name, 8 if n == 16 else n) for name, n in USED])
    assert keys(guesses(old, new)) == keys(new)
    assert keys(guesses(old, new, is_in_place=False)) == keys(old)
