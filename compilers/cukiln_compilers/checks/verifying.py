"""Verifies a launch plan against the grid and arguments of one launch."""

from collections.abc import Mapping, Sequence
from typing import Any

from cukiln_compilers.checks import search
from cukiln_compilers.checks.intervals import interval_of
from cukiln_compilers.checks.report import LaunchPlan
from cukiln_compilers.checks.terms import EXTENT, GRID, SCALAR, Term, wrapped
from cukiln_core.errors import BoundsError

_GRID = [Term(GRID, "i32", value=axis) for axis in range(3)]


def arguments_read(plan: LaunchPlan) -> list[Term]:
    read = [term.leaves for term in plan.preconditions] + [check.leaves for check in plan.checks]
    return [leaf for leaf in frozenset().union(*read) if leaf.op in (EXTENT, SCALAR)]


def verify(kernel: str, plan: LaunchPlan, grid: Sequence[int], args: Mapping[str, Any]) -> None:
    """Raises BoundsError, or Undecided if only the device can tell."""
    values = dict(zip(_GRID, (*grid, 1, 1), strict=False))
    try:
        values |= {leaf: _value_of(leaf, args) for leaf in arguments_read(plan)}
    except (AttributeError, LookupError, TypeError):
        raise search.Undecided from None
    for precondition in plan.preconditions:
        points = {leaf: (value, value) for leaf, value in values.items()}
        if interval_of(precondition, points) != (1, 1):
            numbers = sorted(f"{leaf!r} is {values[leaf]}" for leaf in precondition.leaves)
            raise BoundsError(
                f"{kernel}: the precondition {precondition!r} is false: {', '.join(numbers)}"
            )
    if 0 in grid:
        return
    for check in plan.checks:
        if violation := search.find_violation(check, values):
            raise BoundsError(search.describe(check, violation, kernel))


def _value_of(leaf: Term, args: Mapping[str, Any]) -> int:
    number = args[leaf.value] if leaf.op == SCALAR else args[leaf.value[0]].shape[leaf.value[1]]
    if not isinstance(number, int):
        raise TypeError(number)
    return wrapped(number, leaf.type)
