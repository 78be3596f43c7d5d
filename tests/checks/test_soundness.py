"""Generated kernels, shapes and grids: the ladder must agree with the oracle on every run."""

import os
import random
from collections import Counter

import pytest

import cukiln
from cukiln_compilers.checks.ladder import hoisting, prover, rungs
from tests.support import oracle

SEEDS = range(int(os.environ.get("SOUNDNESS_SEEDS", 8)))
KERNELS_PER_SEED, RUNS_PER_KERNEL = 20, 14
COUNTS = [f"ct.num_tiles({x}, {axis}, (4, 8))" for x in "AB" for axis in (0, 1)]
ACCESSES = [
    "touch({x}, {i}, {j})",
    "touch({x}, {i}, {j})",
    "touch({x}, {i}, 0)",
    "total = total + ct.load({x}, ({i}, {j}), (4, 8))",
    "total = total + ct.load({x}, ({i}, 0), (4, 8))",
    "ct.store(B, (0, 0), ct.load({x}, ({i}, {j}), (4, 8), order=(1, 0)))",
    "ct.store({x}, ({i}, {j}), ct.zeros((4, 8), ct.float32), check_bounds=False)",
    "{x}.tiled_view((4, 8), traversal_steps=(3, 11)).store(({i}, {j}), ct.zeros((), A.dtype))",
    "{x}.tiled_view((4, 8)).atomic_store_add(({i}, {j}), ct.ones((4, 8), ct.float32))",
]
OPERATIONS = [
    *["{a} + {b}", "{a} - {b}", "{a} + 1", "{a} - 1", "{a} * 2", "{a} * {b}", "3 - {a}"],
    *["{a} // 2", "{a} % 3", "ct.cdiv({a}, 2)", "{a} % max({b}, 1)", "{a} // max({b}, 1)"],
    *["min({a}, {b})", "max({a}, {b})", "min(max({a}, 0), {count} - 1)", "{a} & 3", "{a} >> 1"],
    *["{a} if {a} < {b} else 0", "{a} ^ 1", "abs({a})", "ct.int32(ct.int64({a}) + {b})"],
    *["{a} * 65536 * 32768", "{a} + 2147483647 - 2147483646", "({a} + 2147483647) // 1073741824"],
]
RANGES = [
    *["{count}", "{count}", "{count}", "{small}", "{small}, {count}", "{small}, {small}"],
    *["ct.bid(0), {count}, ct.num_blocks(0)", "0, {count}, 2", "{count} - 1", "{count} + 1"],
    *["0, {count}, max(m, 1)", "2"],
]
CONDITIONS = ["{a} < {count}", "0 <= {a} < {count}", "{a} <= {count}", "{a} >= {b}", "{a} != {b}"]
CONDITIONS += ["{a} < 0 or {a} >= {count}", "{a} == {b}"]
PRECONDITIONS = ["A.shape[0] == B.shape[0]", "A.shape[1] % 8 == 0", "B.shape[1] >= A.shape[0] * 2"]
PRECONDITIONS += ["n * 4 <= A.shape[0]", "n >= 0", "A.shape[0] % 4 == 0", "B.shape[0] > 0"]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def leaf(self, variables):
        others = ["0", "0", "1", "n", "m", "ct.bid(0)", "ct.bid(1)", "loaded"]
        return self.pick(variables if variables and self.random.random() < 0.7 else others)

    def index(self, variables, depth=2):
        if depth == 0 or self.random.random() < 0.55:
            return self.leaf(variables)
        a, b = (self.index(variables, depth - 1) for _ in "ab")
        # Not a constant, which the frontend would fold without wrapping.
        a = "ct.bid(1)" if a.isdigit() else a
        return f"({self.pick(OPERATIONS).format(a=a, b=b, count=self.pick(COUNTS))})"

    def statements(self, variables, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(1, 2)):
            kind = self.pick(
                ["access", "for", "for", "if", "jump", "while"] if depth else ["access"]
            )
            parts = {
                "a": self.leaf(variables),
                "b": self.leaf(variables),
                "count": self.pick(COUNTS),
                "small": self.leaf(variables),
            }
            condition, name = (
                self.pick(CONDITIONS).format(**parts),
                f"v{self.random.randrange(10**6)}",
            )
            if kind in ("access", "jump"):
                i, j = (self.index(variables) for _ in "ij")
                j = f"at({self.leaf(variables)})" if self.random.random() < 0.08 else j
                here = [self.pick(ACCESSES).format(x=self.pick("AB"), i=i, j=j)]
                if kind == "jump":
                    jump = self.pick(["break", "continue", "return"] if in_loop else ["return"])
                    here.insert(self.random.randint(0, 1), f"if {condition}: {jump}")
                lines += here
                continue
            if kind == "if":
                lines.append(f"if {condition}:")
            elif kind == "for":
                lines.append(f"for {name} in range({self.pick(RANGES).format(**parts)}):")
            else:
                lines += [f"{name} = -1", f"while {name} < n - 1:", f"    {name} += 1"]
            inner = variables if kind == "if" else [*variables, name]
            can_jump = in_loop or kind != "if"
            lines += [f"    {line}" for line in self.statements(inner, depth - 1, can_jump)]
        return lines

    def kernel(self):
        requires = self.random.sample(PRECONDITIONS, self.pick([0, 0, 1, 2]))
        start = ["loaded = at(0)", "total = ct.zeros((4, 8), ct.float32)"]
        end = "ct.store(I, (0,), ct.sum(total).astype(I.dtype))"
        return "\n".join([*start, *self.statements([], self.random.randint(1, 3)), end]), requires

    def run(self):
        def shape():
            sizes = self.pick([[0, 1, 4, 5, 8, 9, 16, 17], [16, 24, 25, 32, 33]])
            return self.pick(sizes), self.pick(sizes)

        def small():
            return self.pick([-1, 0, 0, 1, 1, 2, 2, 3, 5])

        first = shape()
        return {
            "A": first,
            "B": self.pick([first, shape(), (64, 64)]),
            "I": [small() for _ in range(6)],
            "n": small(),
            "m": small(),
            "grid": (self.pick([1, 2, 3]), self.pick([1, 1, 2])),
        }


def holds(requires, run):
    from types import SimpleNamespace

    names = {"n": run["n"], **{x: SimpleNamespace(shape=run[x]) for x in "AB"}}
    return all(eval(condition, names) for condition in requires)


def differential(build, seed):
    generator, seen = Generator(seed), Counter()
    for _ in range(KERNELS_PER_SEED):
        body, requires = generator.kernel()
        builds = build(body, f"@cukiln.checked(requires=lambda A, B, n: [{', '.join(requires)}])")
        runs = [generator.run() for _ in range(RUNS_PER_KERNEL)]
        try:
            seen.update((axis.rung, axis.placement) for axis in builds.findings().report.axes)
        except cukiln.BoundsError:
            # A compile error is a claim about every run.
            for run in runs:
                with pytest.raises(oracle.OutOfRange):
                    body = builds.variant("as written").stock_result.final_ir[0]
                    oracle.run(body, list(run.values())[:5], run["grid"])
            continue
        for run in runs:
            if holds(requires, run):
                try:
                    seen[builds.is_valid(**run)] += 1
                except AssertionError as error:
                    raise AssertionError(f"{error}\n{requires}\n{body}") from None
            else:
                arguments = list(run.values())[:5]
                assert builds.outcome("launch", arguments, run["grid"]) == "refused"
                assert builds.outcome("device", arguments, run["grid"]) == "asserted"
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_every_stray_access_is_stopped_and_no_valid_run_is_refused(build, seed):
    seen = differential(build, seed)
    assert min(seen[True], seen[False]) > 15
    assert all(seen[kind] for kind in [(2, "discharged"), (4, "discharged"), (5, "in_place")])


def _allowing_one_more(goal):
    return goal._replace(span=goal.span - goal.step)


SABOTAGE = {
    "provenance ignores the axis": (
        rungs.Ladder,
        "_provenance",
        lambda _: lambda self, access: rungs._loop_of(access) and rungs.Verdict(1, ""),
    ),
    "proofs are off by one tile": (
        prover.Prover,
        "proves",
        lambda right: lambda self, goal: right(self, _allowing_one_more(goal)),
    ),
    "launch checks ignore conditions": (
        rungs,
        "_launch_check_for",
        lambda right: lambda a: right(a._replace(place=a.place._replace(conditional=""))),
    ),
    "hoisting forgets empty loops": (
        hoisting,
        "_condition",
        lambda right: lambda check, last: right(check._replace(entered=()), last),
    ),
    "hoisting checks only the first turn": (
        hoisting,
        "_condition",
        lambda right: lambda check, last: right(check._replace(travels=()), last),
    ),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_a_broken_rung_is_caught(build, monkeypatch, fault):
    owner, name, spoil = SABOTAGE[fault]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises((AssertionError, pytest.fail.Exception), match=r"for \[\(|DID NOT RAISE"):
        for seed in range(8):
            differential(build, seed)
