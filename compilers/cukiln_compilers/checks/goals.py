"""What must hold for one axis of one tile access, and the loops that it must hold over."""

from typing import NamedTuple

from cukiln_compilers.checks.terms import Term
from cukiln_core.values import Json


class Goal(NamedTuple):
    """Holds if `0 <= tile` and `tile * step + span <= extent`, in exact arithmetic."""

    tile: Term  # the index
    extent: Term
    step: int  # elements from one tile's start to the next
    span: int  # elements that must lie inside: one, or all of a tile that has check_bounds=False


class Loop(NamedTuple):
    variable: Term
    start: Term
    stop: Term
    step: Term


class LaunchCheck(NamedTuple):
    """A goal over every block and every turn of `loops`, outermost first."""

    array: str
    axis: int
    goal: Goal
    loops: tuple[Loop, ...]

    @property
    def leaves(self) -> frozenset[Term]:
        bounds = (term.leaves for loop in self.loops for term in loop[1:])
        return self.goal.tile.leaves.union(self.goal.extent.leaves, *bounds)

    def to_json(self) -> Json:
        tile, extent, step, span = self.goal
        loops = [[term.to_json() for term in loop] for loop in self.loops]
        return [self.array, self.axis, [tile.to_json(), extent.to_json(), step, span], loops]

    @classmethod
    def from_json(cls, sent: Json) -> "LaunchCheck":
        array, axis, (tile, extent, step, span), loops = sent
        goal = Goal(Term.from_json(tile), Term.from_json(extent), step, span)
        return cls(array, axis, goal, tuple(Loop(*map(Term.from_json, loop)) for loop in loops))
