"""Proves goals at compile time, from arithmetic, loop bounds and the conditions that hold.

A term becomes a linear form over unknowns only where it provably cannot wrap. Anything else is a
new unknown, tied to its operands by whatever inequalities are true of the operation.
"""

import itertools
from collections.abc import Iterable, Iterator

from cukiln_compilers.checks.goals import Goal, Loop
from cukiln_compilers.checks.intervals import Interval, before_wrapping, interval_of
from cukiln_compilers.checks.ladder.inequalities import ONE, Linear, combined, contradict
from cukiln_compilers.checks.terms import (
    BLOCK,
    COMPARISONS,
    CONSTANT,
    GRID,
    TYPE_RANGES,
    Term,
    apply,
    negation,
)

# Alternatives, of which one holds; each is inequalities that hold together.
Cases = list[list[Linear]]
_MAX_CASES = 8
_MAX_SPLITS = 4
_MAX_UNKNOWNS = 12


class Prover:
    def __init__(self, loops: Iterable[Loop], facts: Iterable[Term]) -> None:
        self._loops = {loop.variable: loop for loop in loops}
        self._forms: dict[Term, Linear] = {}
        self._intervals: dict[Term, Interval] = {}
        self._ranges: list[Interval] = [(1, 1)]  # for each unknown, ONE first
        # What is true of each unknown by its own definition, and what is true here by assumption.
        self._relations: dict[int, list[Cases]] = {}
        self._facts: list[Cases] = []
        for fact in facts:
            self._facts.append(self._cases(fact))
        for variable in self._loops:  # that a loop has been entered is a fact too
            [unknown] = self._form(variable)
            self._facts += self._relations.pop(unknown)

    def proves(self, goal: Goal) -> bool:
        tile, extent = self._form(goal.tile), self._form(goal.extent)
        room = combined((1, extent), (-goal.step, tile), plus=-goal.span)
        if not self._is_nonnegative(room, _MAX_SPLITS):
            return False
        is_plain = interval_of(goal.tile, self._intervals)[0] >= 0
        return is_plain or self._is_nonnegative(tile, _MAX_SPLITS)

    def _is_nonnegative(self, form: Linear, max_splits: int = 0) -> bool:
        if sum(min(c * end for end in self._ranges[u]) for u, c in form.items()) >= 0:
            return True
        unknowns, relevant = self._gather(form)
        known = [combined((-1, form), plus=-1)]
        known += [inequality for cases in relevant if len(cases) == 1 for inequality in cases[0]]
        for unknown in unknowns:
            least, most = self._ranges[unknown]
            known += [{unknown: 1, ONE: -least}, {unknown: -1, ONE: most}]
        splits = [cases for cases in relevant if len(cases) > 1 and all(cases)]
        return len(unknowns) <= 2 * _MAX_UNKNOWNS and _refuted(known, splits[:max_splits])

    def _gather(self, form: Linear) -> tuple[list[int], list[Cases]]:
        """Gives the nearest unknowns, and all that bears on them. Leaving the rest out is safe."""
        unknowns, relevant = _unknowns_in([[form]]), []
        facts = [(cases, _unknowns_in(cases)) for cases in self._facts]
        for unknown in itertools.islice(unknowns, _MAX_UNKNOWNS):  # the list grows
            linked = self._relations.get(unknown, []) + [
                c for c, among in facts if unknown in among
            ]
            facts = [(cases, among) for cases, among in facts if unknown not in among]
            relevant += linked
            for cases in linked:
                unknowns += [other for other in _unknowns_in(cases) if other not in unknowns]
        return unknowns, relevant

    def _cases(self, condition: Term, truth: bool = True) -> Cases:
        """Gives something that `condition == truth` implies; at the least, one empty case."""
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
            if form is None or not self._fits(term, form):
                self._forms[term] = form = self._unknown(interval_of(term, self._intervals))
                [unknown] = form
                self._relations[unknown] = list(self._relate(term, form))
            self._forms[term] = form
        return self._forms[term]

    def _exact_form(self, term: Term) -> Linear | None:
        """Gives the term's value if nothing wraps, where that is linear."""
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

    def _fits(self, term: Term, form: Linear) -> bool:
        least, most = TYPE_RANGES[term.type]
        exact = before_wrapping(term, self._intervals) if term.args else (least, most)
        if exact and least <= exact[0] and exact[1] <= most:
            return True
        ends = combined((1, form), plus=-least), combined((-1, form), plus=most)
        return all(map(self._is_nonnegative, ends))

    def _unknown(self, within: Interval) -> Linear:
        self._ranges.append(within)
        return {len(self._ranges) - 1: 1}

    def _relate(self, term: Term, own: Linear) -> Iterator[Cases]:
        if term.op == BLOCK:
            # This says nothing about tiles: only the launch can compare the grid with those.
            yield [[_at_most(own, self._form(Term(GRID, "i32", value=term.value)), by=1)]]
        elif loop := self._loops.get(term):
            yield [self._of_loop(own, *map(self._form, loop[1:]))]
        elif term.op in ("floordiv", "cdiv", "mod"):
            yield [self._of_division(term.op, own, *map(self._form, term.args))]
        elif term.op == "cast" and self._is_nonnegative(wide := self._form(term.args[0])):
            yield [[_at_most(own, wide)]]
        elif term.op in ("min", "max"):
            pairs = [(own, self._form(arg)) for arg in term.args]
            pairs = pairs if term.op == "min" else [(other, own) for own, other in pairs]
            yield [[_at_most(smaller, larger) for smaller, larger in pairs]]
            yield [[_at_most(larger, smaller)] for smaller, larger in pairs]
        elif term.op == "where":
            chooser, if_true, if_false = term.args
            branches = ((chooser, if_true), (negation(chooser), if_false))
            yield _either(
                *(_both(self._cases(c), [_equal(own, self._form(v))]) for c, v in branches)
            )

    def _of_loop(self, own: Linear, start: Linear, stop: Linear, step: Linear) -> list[Linear]:
        if not self._is_nonnegative(combined((1, step), plus=-1)):
            return []  # a step that may not be positive proves nothing
        known = [_at_most(start, own), _at_most(own, stop, by=1)]
        if (stride := _constant_of(step) or 0) > 1:
            known += _equal(own, combined((1, start), (stride, self._unknown((0, 2**64)))))
        return known

    def _of_division(self, op: str, own: Linear, dividend: Linear, divisor: Linear) -> list[Linear]:
        if not self._is_nonnegative(combined((1, divisor), plus=-1)):
            return []
        if op != "mod" and (size := _constant_of(divisor)):
            multiple = combined((size, own))
            low, high = (multiple, dividend) if op == "floordiv" else (dividend, multiple)
            return [_at_most(low, high), _at_most(high, low, by=1 - size)]
        known = [own, _at_most(own, divisor, by=1)] if op == "mod" else []
        return [*known, own, _at_most(own, dividend)] if self._is_nonnegative(dividend) else known


def _at_most(smaller: Linear, larger: Linear, by: int = 0) -> Linear:
    return combined((1, larger), (-1, smaller), plus=-by)


def _equal(left: Linear, right: Linear) -> list[Linear]:
    return [_at_most(left, right), _at_most(right, left)]


def _constant_of(form: Linear) -> int | None:
    return form.get(ONE, 0) if form.keys() <= {ONE} else None


def _unknowns_in(cases: Cases) -> list[int]:
    return sorted(
        {unknown for case in cases for inequality in case for unknown in inequality} - {ONE}
    )


def _either(*alternatives: Cases) -> Cases:
    cases = list(itertools.chain(*alternatives))
    return cases if len(cases) <= _MAX_CASES else [[]]


def _both(left: Cases, right: Cases) -> Cases:
    return _either([first + second for first in left for second in right])


def _refuted(known: list[Linear], splits: list[Cases]) -> bool:
    if contradict(known):
        return True
    return bool(splits) and all(_refuted(known + case, splits[1:]) for case in splits[0])
