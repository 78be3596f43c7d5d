"""Proves goals at compile time, from arithmetic, loop bounds and the conditions that hold.

A term becomes a linear form over unknowns only where it provably cannot wrap. Anything else is a
new unknown, tied to its operands by whatever inequalities are true of the operation.
"""

import itertools
from collections.abc import Iterable

from cukiln_core.checks.goals import Goal, Loop
from cukiln_core.checks.intervals import Interval, interval_of
from cukiln_core.checks.terms import (
    BLOCK,
    COMPARISONS,
    CONSTANT,
    GRID,
    TYPE_RANGES,
    Term,
    apply,
    negation,
)
from cukiln_worker.compilers.ladder.inequalities import ONE, Linear, combined, contradict

# Alternatives, of which one holds; each is inequalities that hold together.
Cases = list[list[Linear]]
_MOST_CASES = 8
_MOST_SPLITS = 4


class Prover:
    def __init__(self, loops: Iterable[Loop], facts: Iterable[Term]) -> None:
        self._loops = {loop.variable: loop for loop in loops}
        self._forms: dict[Term, Linear] = {}
        self._intervals: dict[Term, Interval] = {}
        self._ranges: list[Interval] = [(1, 1)]  # for each unknown, ONE first
        self._known: list[Linear] = []
        self._splits: list[Cases] = []
        for fact in facts:
            self._assume(self._cases(fact))
        for variable in self._loops:
            self._form(variable)  # that a loop has been entered is a fact too

    def proves(self, goal: Goal) -> bool:
        tile, extent = self._form(goal.tile), self._form(goal.extent)
        room = combined((1, extent), (-goal.step, tile), plus=-goal.span)
        return self._is_nonnegative(tile, _MOST_SPLITS) and self._is_nonnegative(room, _MOST_SPLITS)

    def _is_nonnegative(self, form: Linear, most_splits: int = 0) -> bool:
        if sum(min(c * end for end in self._ranges[u]) for u, c in form.items()) >= 0:
            return True
        known = [combined((-1, form), plus=-1)]
        unknowns, splits = self._gather(known)
        for unknown in sorted(unknowns):
            least, most = self._ranges[unknown]
            known += [{unknown: 1, ONE: -least}, {unknown: -1, ONE: most}]
        return _refuted(known, splits[::-1][:most_splits])

    def _gather(self, known: list[Linear]) -> tuple[set[int], list[Cases]]:
        """Adds to `known` all that bears on it, and gives the unknowns and splits that do."""
        unknowns = known[0].keys() - {ONE}
        left = [[[inequality]] for inequality in self._known] + self._splits
        taken: list[Cases] = []
        while linked := [cases for cases in left if unknowns & _unknowns_in(cases)]:
            left = [cases for cases in left if not unknowns & _unknowns_in(cases)]
            unknowns = unknowns.union(*map(_unknowns_in, linked))
            taken = linked + taken
        known += [cases[0][0] for cases in taken if len(cases) == 1]
        return unknowns, [cases for cases in taken if len(cases) > 1]

    def _assume(self, cases: Cases) -> None:
        if len(cases) == 1:
            self._known += cases[0]
        elif cases and all(cases):
            self._splits.append(cases)

    def _cases(self, condition: Term, truth: bool = True) -> Cases:
        """Something that `condition == truth` implies; at the least, one empty case."""
        op, args = condition.op, condition.args
        if op == "xor" and args[1].op == CONSTANT:
            return self._cases(args[0], truth != bool(args[1].value))
        if op in COMPARISONS:
            return self._comparison(op, *map(self._form, args), truth=truth)
        if op in ("and", "or"):
            left, right = (self._cases(arg, truth) for arg in args)
            return _both(left, right) if (op == "and") == truth else _either(left, right)
        if op == "where":
            # `a and b` arrives as `b if a else a`, where one branch contradicts its own condition.
            chooser = args[0]
            return _either(
                *(
                    _both(self._cases(chooser, taken), self._cases(value, truth))
                    for taken, value in ((True, args[1]), (False, args[2]))
                    if value != chooser or taken == truth
                )
            )
        return [] if op == CONSTANT and bool(condition.value) != truth else [[]]

    def _comparison(self, op: str, left: Linear, right: Linear, *, truth: bool) -> Cases:
        at_most, at_least = _at_most(left, right), _at_most(right, left)
        below, above = _at_most(left, right, by=1), _at_most(right, left, by=1)
        if op in ("eq", "ne"):
            return [[at_most, at_least]] if (op == "eq") == truth else [[below], [above]]
        holds, fails = (below, at_least) if op == "lt" else (at_most, above)
        return [[holds if truth else fails]]

    def _form(self, term: Term) -> Linear:
        if term not in self._forms:
            form = self._exact_form(term)
            if form is None or not self._fits(form, term.type):
                form = self._unknown(interval_of(term, self._intervals))
                self._forms[term] = form
                self._relate(term, form)
            self._forms[term] = form
        return self._forms[term]

    def _exact_form(self, term: Term) -> Linear | None:
        """The term's value if nothing wraps, where that is linear."""
        if term.op == CONSTANT:
            return combined(plus=term.value)
        if term.op == "cast":
            return self._form(term.args[0])
        if term.op not in ("add", "sub", "mul", "mod"):
            return None
        left, right = map(self._form, term.args)
        if term.op in ("add", "sub"):
            return combined((1, left), (1 if term.op == "add" else -1, right))
        if term.op == "mod":
            if (divisor := _constant_of(right) or 0) <= 0:
                return None
            return combined((1, left), (-divisor, self._form(apply("floordiv", *term.args))))
        for factor, other in ((_constant_of(left), right), (_constant_of(right), left)):
            if factor is not None:
                return combined((factor, other))
        return None

    def _fits(self, form: Linear, type: str) -> bool:
        least, most = TYPE_RANGES[type]
        ends = combined((1, form), plus=-least), combined((-1, form), plus=most)
        return all(map(self._is_nonnegative, ends))

    def _unknown(self, within: Interval) -> Linear:
        self._ranges.append(within)
        return {len(self._ranges) - 1: 1}

    def _relate(self, term: Term, own: Linear) -> None:
        if term.op == BLOCK:
            # This says nothing about tiles: only the launch can compare the grid with those.
            self._known.append(_at_most(own, self._form(Term(GRID, "i32", value=term.value)), by=1))
        elif loop := self._loops.get(term):
            self._relate_loop(own, *map(self._form, loop[1:]))
        elif term.op in ("floordiv", "cdiv", "mod"):
            self._relate_division(term.op, own, *map(self._form, term.args))
        elif term.op in ("min", "max"):
            pairs = [(own, self._form(arg)) for arg in term.args]
            pairs = pairs if term.op == "min" else [(other, own) for own, other in pairs]
            self._known += [_at_most(smaller, larger) for smaller, larger in pairs]
            self._assume([[_at_most(larger, smaller)] for smaller, larger in pairs])
        elif term.op == "where":
            chooser, if_true, if_false = term.args
            branches = ((chooser, if_true), (negation(chooser), if_false))
            chosen = (_both(self._cases(c), [_equal(own, self._form(v))]) for c, v in branches)
            self._assume(_either(*chosen))

    def _relate_loop(self, own: Linear, start: Linear, stop: Linear, step: Linear) -> None:
        if not self._is_nonnegative(combined((1, step), plus=-1)):
            return  # a step that may not be positive proves nothing
        self._known += [_at_most(start, own), _at_most(own, stop, by=1)]
        if (stride := _constant_of(step) or 0) > 1:
            turns = self._unknown((0, 2**64))
            self._known += _equal(own, combined((1, start), (stride, turns)))

    def _relate_division(self, op: str, own: Linear, dividend: Linear, divisor: Linear) -> None:
        if not self._is_nonnegative(combined((1, divisor), plus=-1)):
            return
        if op == "mod":
            self._known += [own, _at_most(own, divisor, by=1)]
        elif size := _constant_of(divisor):
            multiple = combined((size, own))
            low, high = (multiple, dividend) if op == "floordiv" else (dividend, multiple)
            self._known += [_at_most(low, high), _at_most(high, low, by=1 - size)]
            return
        if self._is_nonnegative(dividend):
            self._known += [own, _at_most(own, dividend)]


def _at_most(smaller: Linear, larger: Linear, by: int = 0) -> Linear:
    return combined((1, larger), (-1, smaller), plus=-by)


def _equal(left: Linear, right: Linear) -> list[Linear]:
    return [_at_most(left, right), _at_most(right, left)]


def _constant_of(form: Linear) -> int | None:
    return form.get(ONE, 0) if form.keys() <= {ONE} else None


def _unknowns_in(cases: Cases) -> set[int]:
    return {unknown for case in cases for inequality in case for unknown in inequality} - {ONE}


def _either(*alternatives: Cases) -> Cases:
    cases = list(itertools.chain(*alternatives))
    return cases if len(cases) <= _MOST_CASES else [[]]


def _both(left: Cases, right: Cases) -> Cases:
    return _either([first + second for first in left for second in right])


def _refuted(known: list[Linear], splits: list[Cases]) -> bool:
    if contradict(known):
        return True
    return bool(splits) and all(_refuted(known + case, splits[1:]) for case in splits[0])
