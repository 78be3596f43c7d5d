"""What takes the source route, what may not, and that either way the cubin is stock's."""

import enum

import cuda.tile as ct
import pytest
from cuda.tile import compilation

from cukiln_compilers.cutile import CutileReason
from tests.support.kernels import HEADER, array, filling, new_number, signature, stock

HELPER = "def add(a, b=2, *rest, scale=3, **more):\n    return (a + b) * scale\n"
SENDABLE = {
    "constant": ("N", "N = 7"),
    "negative zero": ("N", "N = -0.0"),
    "nan": ("N", "N = float('nan')"),
    "nested tuple": ("T[1][0]", "T = (1, (2.5, None), 'a')"),
    "math": ("-math.inf", "import math"),
    "numpy constant": ("np.inf", "import numpy as np"),
    "numpy dtype": ("np.float16(3)", "import numpy as np"),
    "dtype": ("D(3)", "D = ct.int8"),
    "imported by name": ("cdiv(7, 2)", "from cuda.tile import cdiv"),
    "full module name": ("cuda.tile.static_eval(2 + 3)", "import cuda.tile"),
    "helper with defaults": ("add(1) + add(1, 5, scale=2)", HELPER),
    "decorated helper": ("add(1)", "@ct.function\n" + HELPER),
    "helper as a value": ("call(add)", HELPER + "def call(f):\n    return f(4)"),
    "helpers in a tuple": ("F[0](1)", HELPER + "F = (add,)"),
    "recursion": ("f(3)", "def f(n):\n    return 1 if n == 0 else n * f(n - 1)"),
    "closure": ("f()", "def make(n):\n    def f():\n        return n\n    return f\nf = make(9)"),
    "lambda inside": ("(lambda n: n + N)(1)", "N = 4"),
    "class as namespace": ("C.N + C.f()", "class C:\n    N = 3\n    def f():\n        return 4"),
    "enum": ("E.B.value + (E.A == E.C)", "import enum\nE = enum.Enum('E', dict(A=1, B=5, C=1))"),
    "integer enum": ("M + 1", "import enum\nclass E(enum.IntEnum):\n    A = 4\nM = E.A"),
    "shadowed builtin": ("min(1, 2)", "def min(a, b):\n    return 77"),
    "pure static_eval": ("ct.static_eval(max(L) * len(L) + x.ndim)", "L = [3, 9]"),
    "static_assert": ("ct.static_assert(N > 1, f'{hash(N)}') is None", "N = 2"),
    "static_iter": ("tuple(i * i for i in ct.static_iter(range(N)))[2]", "N = 3"),
    "a global that a parameter hides": ("x.ndim", "x = object()"),
    "a name that is missing, in dead code": ("1 if True else nowhere", ""),
}
DATACLASS = "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C:\n    n: int\n"
UNSENDABLE = {
    "hash": ("ct.static_eval(hash('a') % 100)", "", CutileReason.IMPURE_STATIC),
    "static call": ("ct.static_eval(add(1))", HELPER, CutileReason.IMPURE_STATIC),
    "static identity": ("ct.static_eval(A is B)", "A = B = (1, 2)", CutileReason.IMPURE_STATIC),
    "static globals": ("ct.static_eval(globals()['N'])", "N = 5", CutileReason.IMPURE_STATIC),
    "static set": ("ct.static_eval(max({1, 2}))", "", CutileReason.IMPURE_STATIC),
    "static foreign dtype": (
        "ct.static_eval(np.float32 == ct.float32)",
        "import numpy as np",
        CutileReason.IMPURE_STATIC,
    ),
    "dataclass": ("V.n", DATACLASS + "V = C(3)", CutileReason.UNSENDABLE_VALUE),
    "dataclass made inside": ("C(4).n", DATACLASS, CutileReason.UNSENDABLE_VALUE),
    "numpy scalar": ("V", "import numpy as np\nV = np.float16(0.1)", CutileReason.UNSENDABLE_VALUE),
    "int subclass": ("V", "class I(int): pass\nV = I(3)", CutileReason.UNSENDABLE_VALUE),
    "enum with behaviour": (
        "E.A == E.B",
        "import enum\nclass E(enum.Enum):\n    A = 1\n    B = 2\n"
        "    def __eq__(s, o): return True\n    def __hash__(s): return 0",
        CutileReason.UNSENDABLE_VALUE,
    ),
    "enum of dtypes": (
        "E.A == E.B",
        "import enum, numpy as np\nE = enum.Enum('E', dict(A=np.float32, B=ct.float32))",
        CutileReason.UNSENDABLE_VALUE,
    ),
    "enum of another enum's members": (
        "E.A == E.B",
        "import enum\nF = enum.Enum('F', 'X Y')\nE = enum.Enum('E', dict(A=F.X, B=F.Y))",
        CutileReason.UNSENDABLE_VALUE,
    ),
    "enum of tuples with such members": (
        "E.A == E.A",
        "import enum\nF = enum.IntEnum('F', 'X')\nE = enum.Enum('E', dict(A=(1, F.X)))",
        CutileReason.UNSENDABLE_VALUE,
    ),
    "object that raises when looked at": (
        "1 if True else P",
        "import weakref\nP = weakref.proxy(lambda: 1)",
        CutileReason.UNSENDABLE_VALUE,
    ),
    "module passed on": (
        "f(math)",
        "import math\ndef f(m):\n    return m.pi",
        CutileReason.NAMESPACE_AS_VALUE,
    ),
    "getattr": ("getattr(math, 'e')", "import math", CutileReason.NAMESPACE_AS_VALUE),
    "wrapped helper": (
        "outer(1)",
        HELPER + "import functools\n@functools.wraps(add)\ndef outer(a):\n    return add(a) + 1",
        CutileReason.UNSENDABLE_FUNCTION,
    ),
    "no source, in dead code": (
        "1 if True else f()",
        "exec('def f(): pass')",
        CutileReason.NO_SOURCE,
    ),
    "printed closure": ("print(lambda: 1) is None", "", CutileReason.PRINTS_FUNCTION),
}


@pytest.mark.parametrize("case", SENDABLE)
def test_the_source_route_gives_stocks_cubin(client, write, case):
    kernel = write(filling(*SENDABLE[case])).kernel
    result = client.compile(kernel, signature(), "sm_90")
    assert (result.route, result.reason) == ("source", None)
    assert result.cubin == stock(kernel)


@pytest.mark.parametrize("case", UNSENDABLE)
def test_what_cannot_be_proven_takes_the_bytecode_route(client, write, case):
    value, before, reason = UNSENDABLE[case]
    # Several cases give the same bytecode, but for the name of their file.
    kernel = write(filling(value, before), f"kernels_{new_number()}.py").kernel
    result = client.compile(kernel, signature(), "sm_90")
    assert (result.route, result.reason, result.outcome) == ("bytecode", reason, "compiled")
    assert result.cubin == stock(kernel)


def test_a_patched_cuda_tile_is_obeyed(client, write, monkeypatch):
    kernel = write(filling("ct.maximum(1, ct.bid(0))")).kernel
    before = client.compile(kernel, signature(), "sm_90")
    monkeypatch.setattr(ct, "maximum", ct.minimum)
    after = client.compile(kernel, signature(), "sm_90")
    assert after.reason == CutileReason.PATCHED_FRONTEND
    assert before.cubin != after.cubin == stock(kernel)


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@pytest.mark.quick
def test_every_kind_of_parameter_travels(client, write):
    kernel = write(
        HEADER
        + """from typing import Annotated
Wide = Annotated[ct.Array, ct.ArrayAnnotation(index_dtype=ct.int64, static_shape_dims=(0,))]
@ct.kernel(occupancy=ct.ByTarget(sm_90=2, default=1), opt_level=ct.ByTarget(sm_80=1, sm_90=2))
def kernel(x: Wide, y, z, many, n: ct.ScalarInt64, pair: tuple[int, ct.Constant], c, d, s):
    value = ct.load(many[0], (0,), (16,)) + ct.load(y, (0,), (16,)) + n + pair[0] + pair[1]
    ct.store(z, (0,), (value + c.value + x.shape[0]).astype(d).astype(z.dtype))
"""
    ).kernel
    chosen = signature(
        array(index_dtype=ct.int64, shape_constant=[32]),
        array(alias_groups=["shared"]),
        array(alias_groups=["shared"]),
        compilation.ListConstraint(array(), alias_groups=(), elements_may_alias=True),
        compilation.ScalarConstraint(ct.int64),
        (compilation.ScalarConstraint(ct.int32), 2.5),
        Colour.BLUE,
        ct.bfloat16,
        "text",
        convention=3,
    )
    result = client.compile(kernel, chosen, "sm_90")
    assert result.route == "source"
    assert result.symbol == chosen.with_mangled_symbol("kernel").symbol
    assert result.cubin == stock(kernel, chosen)


@pytest.mark.parametrize("unsendable", ["", " + ct.static_eval(hash(0))"])
@pytest.mark.quick
def test_names_freeze_at_the_first_compile_and_attributes_do_not(client, write, unsendable):
    module = write(filling("N + C.N" + unsendable, "N = 1\nclass C:\n    N = 10"))
    first = client.compile(module.kernel, signature(), "sm_90").cubin
    assert first == stock(module.kernel)
    module.N = 2
    assert client.compile(module.kernel, signature(), "sm_90").cubin == first
    module.C.N = 20
    assert (
        first != client.compile(module.kernel, signature(), "sm_90").cubin == stock(module.kernel)
    )


BRANCHING = (
    HEADER
    + """
def helper():
    return SCALE
def make(wrap=lambda function: function):
    called = wrap(helper)
    @ct.kernel
    def kernel(x, uses_helper):
        ct.store(x, (0,), ct.full((16,), called() if uses_helper else 7, ct.float32))
    return kernel
"""
)


def assert_as_stock(client, kernel, uses_helper):
    chosen = signature(array(), uses_helper)
    result = client.compile(kernel, chosen, "sm_90")
    assert (result.route, result.cubin) == ("source", stock(kernel, chosen))
    return result.cubin


def test_a_helper_freezes_only_when_a_compile_reaches_it(client, write):
    module = write(BRANCHING)
    kernel = module.make()
    assert_as_stock(client, kernel, uses_helper=False)  # SCALE is not even defined yet
    module.SCALE = 1
    assert_as_stock(client, kernel, uses_helper=False)
    module.SCALE = 2
    frozen = assert_as_stock(client, kernel, uses_helper=True)
    module.SCALE = 3
    assert assert_as_stock(client, module.make(), uses_helper=True) == frozen
    assert assert_as_stock(client, module.make(ct.function), uses_helper=True) != frozen


def test_a_helper_thaws_when_cuda_tile_would_forget_it(client, write):
    module = write(BRANCHING + "SCALE = 1")
    frozen = assert_as_stock(client, module.make(), uses_helper=True)
    module.SCALE = 2
    many = "def make(n):\n    def f(): return n\n    return f\nF = tuple(map(make, range(128)))"
    other = write(filling("len(tuple(F[n]() for n in ct.static_iter(range(128))))", many)).kernel
    assert client.compile(other, signature(), "sm_90").cubin == stock(other)
    assert assert_as_stock(client, module.make(), uses_helper=True) != frozen


def test_the_fallback_compiles_from_the_same_snapshot(client, new_client, write):
    from tests.support.network import unused_url

    module = write(filling("N", "N = 31"))
    served = client.compile(module.kernel, signature(), "sm_90")
    module.N = 32
    offline = new_client(unused_url(), CUKILN_STRICT=0).compile(module.kernel, signature(), "sm_90")
    assert (offline.outcome, offline.cubin) == ("fallback", served.cubin)


def test_text_is_read_from_disk_as_stock_reads_it(client, write):
    module = write(filling("41"))
    with open(module.__file__, "w") as file:
        file.write(filling("42 + len((1, 2))"))
    assert client.compile(module.kernel, signature(), "sm_90").cubin == stock(module.kernel)


def test_a_snapshot_keeps_no_unrelated_global_alive(client, write):
    import weakref

    module = write(filling(before="class Tensor: pass\nbig = Tensor()"))
    big = weakref.ref(module.big)
    client.compile(module.kernel, signature(), "sm_90")
    del module.big
    assert big() is None


def test_values_nested_past_the_limit_take_the_bytecode_route(client, write):
    kernel = write(filling("len(T)", "T = ()\nfor _ in range(40):\n    T = (T,)")).kernel
    assert client.compile(kernel, signature(), "sm_90").reason == CutileReason.UNSENDABLE_VALUE
