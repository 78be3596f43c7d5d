"""Which rung decides what, the two policies, and what a user is told."""

import re

import cuda.tile as ct
import pytest

import cukiln
from examples import EXAMPLES
from tests.support.checking import SIGNATURE, disassemble, source
from tests.support.kernels import HEADER, array, bytecode, export, signature

pytestmark = pytest.mark.quick

ROWS = "ct.num_tiles(A, 0, (4, 8))"
OVER_B = "for k in range(ct.num_tiles(B, 0, (4, 8))):\n    touch(A, k, 0)"


def first_axis(builds):
    [row] = [row for row in builds.findings().report.axes if (row.array, row.axis) == ("A", 0)]
    return row


@pytest.mark.parametrize(
    ("body", "requires", "rung", "placement"),
    [
        (f"for k in range({ROWS}):\n    touch(A, k, 0)", "", 1, "discharged"),
        ("for k in range(ct.cdiv(A.shape[0], 4)):\n    touch(A, k, 0)", "", 1, "discharged"),
        (f"for k in range({ROWS} - 1):\n    touch(A, k + 1, 0)", "", 2, "discharged"),
        (f"i = at(0)\nif 0 <= i < {ROWS}:\n    touch(A, i, 0)", "", 2, "discharged"),
        (f"if ct.bid(0) >= {ROWS}: return\ntouch(A, ct.bid(0), 0)", "", 2, "discharged"),
        (f"touch(A, min(max(at(0), 0), {ROWS} - 1), 0)", "A.shape[0] > 0", 3, "discharged"),
        ("touch(A, ct.bid(0), 0)", "", 2, "discharged"),
        (OVER_B, "A.shape[0] == B.shape[0]", 3, "discharged"),
        (OVER_B, "", 4, "discharged"),
        ("touch(A, 0, 0)", "", 4, "discharged"),
        ("touch(A, at(0), 0)", "", 5, "in_place"),
        ("i = at(0)\nfor k in range(n):\n    touch(A, (i + 3 * k) // 2, 0)", "", 5, "hoisted"),
        ("for k in range(n):\n    touch(A, at(k), 0)", "", 5, "in_place"),
    ],
)
def test_each_rung_decides_its_own(build, body, requires, rung, placement):
    row = first_axis(build(body, f"@cukiln.checked(requires=lambda A, B: [{requires}])"))
    assert (row.rung, row.placement) == (rung, placement)


def test_static_extents_fold_and_a_violation_does_not_compile(write):
    def explain(turns):
        kernel = write(
            f"{HEADER}from typing import Annotated\n@ct.kernel\n"
            "def kernel(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,))]):\n"
            f"    for k in range({turns}):\n        ct.store(x, (k,), ct.zeros((16,), x.dtype))\n"
        ).kernel
        return cukiln.explain(kernel, signature(array(shape_constant=[40]), convention=2))

    assert [(row.rung, row.why) for row in explain(3).axes] == [(2, "proven")]
    with pytest.raises(cukiln.BoundsError) as raised:
        explain(4)
    assert isinstance(raised.value, ct.TileError)
    assert "kernel: x, axis 0: tile index 3 is out of range: an extent of 40" in str(raised.value)
    assert 'kernels.py", line 6' in str(raised.value)


THREE_LOOPS = """
    base, p, q = at(0), at(1), at(2)
    for i in range(p):
        for j in range(q):
            for k in range(n):
                touch(A, base + 4 * i - j + k, 0)
"""


def test_an_assert_sits_before_the_loops_when_optimized_and_at_the_access_in_debug(write):
    kernel = write(source(THREE_LOOPS, "@cukiln.checked")).kernel
    optimized, debug = (disassemble(bytecode(kernel, SIGNATURE, info)) for info in ("line", "full"))
    assert optimized.index("kernel: A, axis 0") < optimized.index(" for ")
    assert debug.rindex(" for ") < debug.index("kernel: A, axis 0") < debug.index("store_view")
    assert [text.count("kernel: A, axis 0") for text in (optimized, debug)] == [1, 1]

    in_debug = cukiln.explain(kernel, SIGNATURE, cukiln.CompileOptions().debug_info("full"))
    report = cukiln.explain(kernel, SIGNATURE)
    assert (report.discharged, report.hoisted, report.in_place) == (3, 2, 0)
    assert (in_debug.discharged, in_debug.hoisted, in_debug.in_place) == (3, 0, 2)


def test_a_check_hoisted_through_three_loops_is_exact(build):
    builds = build(THREE_LOOPS)
    assert builds.is_valid(A=(32, 8), I=[2, 2, 3], n=2)
    assert not builds.is_valid(A=(28, 8), I=[2, 2, 3], n=2)
    assert not builds.is_valid(A=(32, 8), I=[1, 2, 3], n=2)


@pytest.mark.parametrize("name", ["swizzled_matmul", "persistent_matmul", "flash_attention"])
def test_matmul_and_attention_keep_no_check_on_the_device(name):
    report = cukiln.explain(EXAMPLES[name].kernel, EXAMPLES[name].signature())
    assert report.discharged == len(report.axes) >= 6


def test_a_fully_proven_kernel_shares_its_bytecode_with_its_twin(build):
    builds = build(OVER_B + "\ntouch(B, ct.bid(0), n)")
    assert builds.variant("launch").bytecode == builds.variant("unchecked").bytecode
    assert builds.variant("device").bytecode != builds.variant("unchecked").bytecode
    assert builds.findings("device").report == builds.findings("launch").report


@pytest.mark.parametrize("index_dtype", [ct.int32, ct.int64])
@pytest.mark.parametrize("info", ["line", "full"])
def test_the_real_assembler_takes_every_kind_of_check(write, index_dtype, info):
    body = THREE_LOOPS + "    touch(B, ct.int64(n) * 3, ct.int32(ct.uint32(at(3)) % 5))\n"
    decorator = "@cukiln.checked(requires=lambda A, n: [A.shape[-1] % 8 == 0, n // 2 != 3])"
    matrix = array(ndim=2, index_dtype=index_dtype)
    chosen = signature(matrix, matrix, *SIGNATURE.parameters[2:])
    cubin = export(write(source(body, decorator)).kernel, chosen, info)
    assert b"cuKiln: kernel: B, axis 1: tile index out of range" in cubin
    assert b"cuKiln: kernel: the precondition A.shape[1] % 8 == 0 is false" in cubin


def test_what_is_not_covered_is_counted_as_unchecked(write):
    kernel = write(
        HEADER
        + """@ct.kernel
def kernel(x, many, y):
    lanes = ct.arange(4, dtype=ct.int32)
    ct.scatter(x, lanes, ct.load(many[ct.bid(0)], (0,), (4,)))
    ct.store(x.slice(0, 2, 90), (0,), ct.zeros((4,), x.dtype))
    ct.store_advanced_indexing(y, (lanes, ct.Slice(0, 4)), ct.zeros((4, 4), y.dtype))
"""
    ).kernel
    arrays = ct.compilation.ListConstraint(array(), alias_groups=(), elements_may_alias=False)
    report = cukiln.explain(kernel, signature(array(), arrays, array(ndim=2)))
    assert [
        (row.line, row.array, row.why) for row in report.axes if row.placement == "unchecked"
    ] == [
        (5, "x", "through pointers; cuda-tile masks it"),
        (5, "many", "an index into a list"),
        (6, "x", "whether the slice lies inside its array"),
        (7, "y", "advanced indexing"),
        (7, "y", "advanced indexing"),
    ]
    assert (report.discharged, report.in_place, report.unchecked) == (1, 1, 5)


@pytest.mark.parametrize(
    "body",
    [
        "S = A.slice(0, 0, n) if m > 0 else B\ntouch(S, 0, 0)",
        "S = A\nfor _ in range(m):\n    touch(S, 0, 0)\n    S = S.slice(0, 4, n)",
    ],
)
def test_a_slice_stays_unchecked_through_a_branch_or_a_loop(build, body):
    assert build(body).findings().report.unchecked == 1


def test_arrays_with_64_bit_indices_have_provenance_and_guards(write):
    guarded = "if 0 <= n < v.num_tiles(0): v.store((n, j), v.load((i, j)))"
    kernel, wide = (
        write(source(BOUNDED.format(guarded))).kernel,
        array(ndim=2, index_dtype=ct.int64),
    )
    report = cukiln.explain(kernel, signature(wide, wide, *SIGNATURE.parameters[2:]))
    assert sorted(row.rung for row in report.axes) == [1, 1, 1, 2]


def test_the_report_prints_as_a_table(write):
    lines = str(
        cukiln.explain(write(source("if n > 0:\n    touch(A, at(0), 0)")).kernel, SIGNATURE)
    )
    loaded, conditional = (
        "index is known only on the device",
        "access is conditional (inside an if)",
    )
    assert [re.split(" {2,}", line) for line in lines.split("\n")] == [
        ["kernel: 0 discharged, 0 hoisted, 3 in place, 0 unchecked"],
        ["line", "array", "axis", "rung", "check", "why"],
        ["kernels.py:4 from 10", "A", "0", "5 residual", "in place", f"the {loaded}"],
        ["kernels.py:4 from 10", "A", "1", "5 residual", "in place", f"the {conditional}"],
        ["kernels.py:8 from 10", "I", "0", "5 residual", "in place", f"the {conditional}"],
    ]


def test_denying_device_checks_names_the_access_and_a_precondition_that_clears_it(build):
    body = "if n > 0:\n    " + OVER_B.replace("\n", "\n    ").replace("k, 0", "k, 2")
    declared = []

    def report():
        settings = f"requires=lambda A, B: [{', '.join(declared)}], deny_in_kernel_checks=True"
        return build(body, f"@cukiln.checked({settings})").findings("device").report

    for axis in (0, 1):
        with pytest.raises(cukiln.BoundsError, match=f"kernel: A, axis {axis}: ") as raised:
            report()
        declared.append(re.search(r"requires=\[(.*)\] would clear it", str(raised.value))[1])
    assert declared == ["B.shape[0] <= A.shape[0]", "17 <= A.shape[1]"]
    assert report().discharged == 2


def test_denying_covers_hoisted_checks_and_admits_when_no_precondition_helps(build):
    with pytest.raises(cukiln.BoundsError, match="No precondition"):
        build(THREE_LOOPS, "@cukiln.checked(deny_in_kernel_checks=True)").findings()


BOUNDED = """
    v, w = cukiln.bounded(A, (4, 8)), cukiln.bounded(B, (4, 8))
    for i in v.tiles(0):
        for j in v.tiles(1):
            {}
"""


def test_a_bounded_view_over_its_own_tiles_costs_nothing(build):
    builds = build(BOUNDED.format("v.store((i, j), v.load((i, j)) + 1)"), "@cukiln.checked")
    for variant in ("launch", "device", "forced"):
        assert [(row.rung, row.line) for row in builds.findings(variant).report.axes] == [
            (1, 12)
        ] * 4
        assert "assert" not in disassemble(builds.variant(variant).bytecode)


@pytest.mark.parametrize(
    ("index", "why"),
    [
        ("v.store((j, i)", "came from another dimension"),
        ("w.store((i, j)", r"another dimension.*requires=\[A.shape\[0\] <= B.shape\[0\]\]"),
        ("v.store((i + 1, j)", "not proven"),
        ("v.store((ct.bid(0), j)", "not proven"),
        ("v.store((at(0), j)", "known only on the device"),
        ("if n > 0: v.store((0, 3)", "conditional"),
    ],
)
def test_an_undecided_bounded_index_does_not_compile(build, index, why):
    with pytest.raises(cukiln.BoundsError, match=why) as raised:
        build(BOUNDED.format(f"{index}, ct.zeros((4, 8), A.dtype))"), "@cukiln.checked").findings()
    assert 'kernels.py", line 12' in str(raised.value)


def test_a_bounded_view_may_use_declared_facts_and_launch_checks(build):
    decorator = "@cukiln.checked(requires=lambda A, B: A.shape[0] == B.shape[0])"
    builds = build(BOUNDED.format("w.store((i, n), v.load((i, j)))"), decorator)
    assert [row.rung for row in builds.findings().report.axes if row.array == "B"] == [3, 4]
    assert builds.outcome("launch", [(8, 8), (8, 8), [0], 1, 0], (1,)) == "refused"
    assert builds.outcome("device", [(8, 8), (8, 8), [0], 1, 0], (1,)) == "asserted"


def test_a_bounded_view_in_an_unchecked_kernel_does_not_compile(write):
    with pytest.raises(ct.TileError, match=r"needs @cukiln\.checked"):
        export(write(source(BOUNDED.format("pass"))).kernel, SIGNATURE)


@pytest.mark.parametrize(
    ("requires", "said"),
    [
        (lambda C: [], "takes 'C', but the kernel's parameters are A, B, I, n, m"),
        (lambda n: 0 < n < 5, "one comparison in each item"),
        (lambda A, B: A.shape == B.shape, "one axis at a time"),
        (lambda A: A.ndim == 2, r"only `\.shape\[axis\]`"),
        (lambda n: n + 1, "must return comparisons"),
        (lambda n: n < 1.5, "integers only"),
        (lambda n: n % 0 == 1, "divides by zero"),
        (lambda A: A.shape[2] > 0, r"A\.shape\[2\], which is not an axis"),
        (lambda A: A > 0, "reads A, which is not an integer"),
        (lambda A: A.shape[0] < 0, "is false"),
    ],
)
def test_a_bad_precondition_is_explained(write, requires, said):
    kernel = write(source("pass")).kernel
    with pytest.raises(cukiln.Error, match=said):
        cukiln.explain(cukiln.checked(kernel, requires=requires), SIGNATURE)


def test_checked_below_ct_kernel_is_refused():
    with pytest.raises(TypeError, match=r"put @ct\.kernel directly on the def"):
        cukiln.checked(lambda x: None)
