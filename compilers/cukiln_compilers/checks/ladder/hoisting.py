"""Moves a device check before as many loops as can decide it, refusing no valid run.

An index that is affine in a loop's variable moves by one stride a turn, modulo 2^32. Valid indices
all lie below 2^31, so they cannot wrap from one to the next: a run is valid exactly when the first
index, and the first plus (turns - 1) strides in 64 bits, are both in range.
"""

import functools
from typing import NamedTuple

from cukiln_compilers.checks.goals import Goal
from cukiln_compilers.checks.intervals import interval_of
from cukiln_compilers.checks.ladder.accesses import Assertion, Frame
from cukiln_compilers.checks.terms import (
    BLOCK,
    CONSTANT,
    GRID,
    TYPE_RANGES,
    Term,
    apply,
    cast,
    constant,
    where,
    without_casts,
)

_MAX_INDEX = TYPE_RANGES["i32"][1]
# Any longer travel is out of range as well, and sums of clamped travels cannot overflow.
_MAX_TRAVEL = 2**32


class _Check(NamedTuple):
    first: Term  # the index on the first turn of each loop left so far
    travels: tuple[Term, ...]  # how far each of those loops moves it
    entered: tuple[Term, ...]  # that each of those loops runs at all


def hoist(goal: Goal, frames: tuple[Frame, ...]) -> tuple[Assertion, str]:
    """Gives the outermost assertion, and what kept it inside the next loop, if anything did."""
    index, last = without_casts(goal.tile), last_index(goal)
    if index.type == "i32":
        last = apply("max", apply("min", last, _MAX_INDEX), -1)
        if index.op == "floordiv" and index.args[1].op == CONSTANT and index.args[1].value > 0:
            index, divisor = index.args[0], index.args[1].value
            beyond = apply("mul", apply("add", last, 1), divisor)
            last = apply("min", apply("sub", beyond, 1), _MAX_INDEX)
    check, assertion = _Check(index, (), ()), Assertion()
    for frame in reversed(frames):
        if not _is_ready(last, frame):
            return assertion, "the array changes inside the loop"
        if isinstance(left := _leave(check, frame), str):
            return assertion, left
        check, assertion = left, Assertion(frame, _condition(left, last))
    return assertion, ""


def last_index(goal: Goal) -> Term:
    """Gives the greatest valid tile index.

    Dividing the extent cannot overflow, as multiplying the index could.
    """
    return apply("floordiv", apply("sub", cast(goal.extent), goal.span), goal.step)


def _leave(check: _Check, frame: Frame) -> _Check | str:
    loop = frame.loop
    if not all(_is_ready(term, frame) for term in check.travels + check.entered):
        return "an inner loop's bounds change inside the outer loop"
    entered = (*check.entered, apply("lt", loop.start, loop.stop))
    if _is_ready(check.first, frame):
        return _Check(check.first, check.travels, entered)
    if (slope := _slope(check.first, frame)) is None:
        if check.first.type != "i32":
            return "a 64-bit index is not hoisted"
        is_computed = all(_is_ready(leaf, frame) for leaf in check.first.leaves - {loop.variable})
        return f"the index is {'not linear in' if is_computed else 'made anew inside'} the loop"
    if interval_of(loop.step, {})[0] <= 0:
        return "the loop's step is known only at run time"
    first = check.first.replacing(lambda leaf: loop.start if leaf == loop.variable else leaf)
    length = apply("sub", cast(loop.stop), cast(loop.start))
    further_turns = apply("floordiv", apply("sub", length, 1), cast(loop.step))
    travel = apply("mul", cast(apply("mul", slope, loop.step)), further_turns)
    travel = apply("max", apply("min", travel, _MAX_TRAVEL), -_MAX_TRAVEL)
    return _Check(first, (*check.travels, travel), entered)


def _condition(check: _Check, last: Term) -> Term:
    least = most = cast(check.first)
    for travel in check.travels:
        least = apply("add", least, apply("min", travel, 0))
        most = apply("add", most, apply("max", travel, 0))
    in_range = apply("and", apply("le", constant(0), least), apply("le", most, last))
    return functools.reduce(
        lambda holds, entered: where(entered, holds, constant(1, "u1")), check.entered, in_range
    )


def _slope(term: Term, frame: Frame) -> Term | None:
    """Gives how far the term moves as the loop's variable grows by one, if that never varies."""
    if term.type != "i32":
        return None
    if term == frame.loop.variable or _is_ready(term, frame):
        return constant(term == frame.loop.variable, "i32")
    if term.op not in ("add", "sub", "mul"):
        return None
    left, right = (_slope(arg, frame) for arg in term.args)
    if left is None or right is None:
        return None
    if term.op != "mul":
        return apply(term.op, left, right)
    for factor, slope in ((term.args[0], right), (term.args[1], left)):
        if _is_ready(factor, frame):
            return apply("mul", slope, factor)
    return None


def _is_ready(term: Term, frame: Frame) -> bool:
    """Says whether the term can be had before the loop, with no risk of a division by zero."""
    if term in frame.visible or term.op in (CONSTANT, BLOCK, GRID):
        return True
    if term.op in ("floordiv", "cdiv", "mod") and interval_of(term.args[1], {})[0] <= 0:
        return False
    return bool(term.args) and all(_is_ready(arg, frame) for arg in term.args)
