"""Seven ways to get a bounds check subtly wrong. `is_valid` holds every variant to the oracle."""

import pytest

pytestmark = pytest.mark.quick


def placements(builds, array="A", axis=0):
    rows = builds.findings().report.axes
    return [(row.rung, row.placement) for row in rows if (row.array, row.axis) == (array, axis)]


def test_1_both_sides_in_64_bits_against_the_axis_that_order_maps_to(build):
    plain = build("touch(A, n, 0)")
    assert [plain.is_valid(n=n) for n in (-1, 0, 3, 4, 2**30)] == [False, True, True, False, False]
    permuted = build("ct.store(B, (0, 0), ct.load(A, (n, m), (4, 8), order=(1, 0)))")
    assert permuted.is_valid(A=(8, 32), n=7, m=0)
    assert not permuted.is_valid(A=(32, 8), n=7, m=0)


def test_1_range_facts_die_at_a_wrap_and_the_host_wraps_as_the_device_does(build):
    wraps = build("if 0 <= n and n + 1 < ct.num_tiles(A, 0, (4, 8)):\n    touch(A, n + 1, 0)")
    assert placements(wraps) == [(5, "in_place")]
    assert not wraps.is_valid(n=2**31 - 1)
    wraps_back = build("for k in range(n):\n    touch(A, (k + m) * 65536 * 65536 + k, 0)")
    assert wraps_back.is_valid(n=4, m=7)
    assert not wraps_back.is_valid(n=5, m=7)
    ends_in_range = build("for k in range(at(0)):\n    touch(A, k * 65536 * 16384, 0)")
    assert not ends_in_range.is_valid(I=[5])


def test_2_a_block_id_proves_nothing_until_the_grid_is_checked(build):
    builds = build("touch(A, ct.bid(0), 0)")
    assert len([check for check in builds.findings().plan.checks if check.axis == 0]) == 1
    assert builds.is_valid(grid=(4,))
    assert not builds.is_valid(grid=(5,))
    guarded = build("if n > 0:\n    touch(A, ct.bid(0), 0)")
    assert placements(guarded) == [(5, "in_place")]


@pytest.mark.parametrize(("bound", "rung"), [("n", 4), ("at(0)", 5)])
def test_3_a_loop_that_never_runs_needs_nothing(build, bound, rung):
    builds = build(f"for k in range({bound}):\n    touch(A, 99, k)")
    assert placements(builds) == [(rung, "discharged" if rung == 4 else "hoisted")]
    assert builds.is_valid(n=0, I=[0])
    assert builds.is_valid(n=-3, I=[-3])
    assert not builds.is_valid(n=1, I=[1])


@pytest.mark.parametrize(
    "body",
    [
        "if n > 5:\n    touch(A, -1, 0)",
        "if n < 5:\n    return\ntouch(A, -1, 0)",
        "for k in range(9):\n    if k >= n: break\n    touch(A, k, 0)",
        "for k in range(9):\n    if k % 9 >= n: continue\n    touch(A, k, 0)",
        "for k in range(9):\n    touch(A, k, 0)\n    if k >= n: break",
        "for k in range(9):\n    touch(A, k, 0)\n    if k >= n: return",
    ],
)
def test_4_a_conditional_access_is_checked_in_place(build, body):
    builds = build(body)
    assert placements(builds) == [(5, "in_place")]
    assert builds.is_valid(n=2)
    assert not builds.is_valid(n=7)


def test_5_across_arrays_tile_counts_decide_and_not_extents(build):
    builds = build("for k in range(ct.num_tiles(B, 0, (4, 8))):\n    touch(A, k, 0)")
    assert builds.is_valid(A=(13, 8), B=(16, 8))
    assert builds.is_valid(A=(40, 8), B=(16, 8))
    assert not builds.is_valid(A=(12, 8), B=(13, 8))


@pytest.mark.parametrize("change", ["k = k + n", "X = B if n > 0 else A"])
def test_5_reassigning_drops_provenance(build, change):
    builds = build(
        f"X = A\nfor k in range(ct.num_tiles(X, 0, (4, 8))):\n    {change}\n    touch(X, k, 0)"
    )
    assert 1 not in [row.rung for row in builds.findings().report.axes]
    assert builds.is_valid(B=(4, 8), n=0)
    assert not builds.is_valid(B=(4, 8), n=1)


def test_6_an_index_takes_the_bounds_of_its_own_loop(build):
    builds = build(
        "p = at(0)\nq = at(1)\nfor i in range(p):\n    for j in range(q):\n        touch(A, j, i)"
    )
    assert placements(builds) == placements(builds, axis=1) == [(5, "hoisted")]
    assert builds.is_valid(A=(4, 64), I=[8, 1])
    assert not builds.is_valid(A=(4, 64), I=[1, 2])


def test_6_a_step_known_only_at_run_time_proves_nothing(build):
    builds = build("for k in range(0, ct.num_tiles(A, 0, (4, 8)), at(0)):\n    touch(A, k, 0)")
    assert placements(builds) == [(5, "in_place")]
    assert "step" in builds.findings().report.axes[-2].why


def test_7_a_split_loop_is_reported_once(build):
    builds = build("for k in range(m):\n    if k < n:\n        touch(B, 0, 0)\n    touch(A, k, 0)")
    loops = [op for op in builds.variant("launch").stock_result.final_ir[0] if op.op == "loop"]
    assert (len(loops), placements(builds)) == (2, [(4, "discharged")])
    assert builds.is_valid(n=2, m=4)
    assert not builds.is_valid(n=2, m=5)


def test_7_without_cuda_tiles_own_check_the_whole_tile_must_fit(build):
    builds = build(
        "for k in range(ct.num_tiles(A, 0, (4, 8))):\n"
        "    ct.store(A, (k, 0), ct.zeros((4, 8), ct.float32), check_bounds=False)"
    )
    assert builds.is_valid(A=(16, 8))
    assert not builds.is_valid(A=(15, 8))
    assert not builds.is_valid(A=(16, 7))


def test_7_a_strided_view_advances_by_its_step(build):
    builds = build(
        "A.tiled_view((4, 8), traversal_steps=(2, 9)).store((n, m), ct.zeros((4, 8), A.dtype))"
    )
    assert builds.is_valid(A=(16, 10), n=7, m=1)
    assert not builds.is_valid(A=(16, 10), n=8, m=0)
    assert not builds.is_valid(A=(16, 9), n=0, m=1)


@pytest.mark.parametrize(
    "body",
    [
        "for k in range(n):\n    total += ct.load(A, (m, 0), (4, 8))",
        "for k in range(3):\n    if n == 0: break\n    total += ct.load(A, (m, 0), (4, 8))",
        "def guarded():\n    if n == 0: return total\n    return ct.load(A, (-1, 0), (4, 8))\n"
        "total = guarded()",
    ],
)
def test_a_load_is_not_lifted_past_its_guard(build, body):
    builds = build(f"total = ct.zeros((4, 8), A.dtype)\n{body}\nct.store(B, (0, 0), total)")
    assert builds.outcome("unchecked", [(16, 8), (16, 8), [0], 0, 9], (1,)) == "out of range"
    assert builds.is_valid(n=0, m=9)
    assert not builds.is_valid(n=1, m=9)
