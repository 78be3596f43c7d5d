"""Decides a launch check for given shapes, scalars and grid, without visiting every block.

Intervals clear a whole box of blocks and loop turns at once; a box that they cannot clear is
halved. At a single point they are exact, so a violation is reported only where one would happen.
A linear index takes one box, and a matmul swizzle a few dozen, whatever the size of the grid.
"""

from collections.abc import Mapping
from typing import NamedTuple

from cukiln_compilers.checks.goals import LaunchCheck
from cukiln_compilers.checks.intervals import Interval, interval_of
from cukiln_compilers.checks.terms import BLOCK, GRID, LOOP, TYPE_RANGES, Term

# About a tenth of a second for a large index expression.
MAX_BOXES = 3000

Box = dict[Term, Interval]


class Violation(NamedTuple):
    block: tuple[int, ...]
    tile: int | None  # None when the index is undefined, as after a division by zero
    extent: int


class Undecided(Exception):
    """The search gave up, or met a loop that may never end. Check on the device instead."""


def find_violation(check: LaunchCheck, values: Mapping[Term, int]) -> Violation | None:
    """Gives a point at which the check fails, or None.

    Raises Undecided. `values` has a number for each extent, scalar and grid axis that the check
    reads.
    """
    given = {leaf: (value, value) for leaf, value in values.items()}
    blocks = [Term(BLOCK, "i32", value=axis) for axis in range(3)]
    whole = {
        b: (0, values[Term(GRID, "i32", value=b.value)] - 1) for b in blocks if b in check.leaves
    }
    boxes = [whole | {loop.variable: TYPE_RANGES[loop.variable.type] for loop in check.loops}]
    tile, extent, step, span = check.goal
    for _ in range(MAX_BOXES):
        if not boxes:
            return None
        known = given | (box := boxes.pop())
        if not _enter_loops(check, box, known):
            continue
        (least, most), (smallest, largest) = interval_of(tile, known), interval_of(extent, known)
        if least >= 0 and most * step + span <= smallest:
            continue
        if not (halves := _halves(box, tile.leaves | extent.leaves)):
            if smallest != largest:
                raise Undecided
            at = tuple(box.get(block, (0,))[0] for block in blocks)
            return Violation(at, least if least == most else None, smallest)
        boxes += halves
    raise Undecided


def _enter_loops(check: LaunchCheck, box: Box, known: Box) -> bool:
    """Narrows each loop variable to the turns that can happen. False if some loop has none."""
    for loop in check.loops:
        start, stop, step = (interval_of(term, known) for term in loop[1:])
        if start[0] >= stop[1]:
            return False
        if step[0] <= 0:
            raise Undecided
        least, most = max(box[loop.variable][0], start[0]), min(box[loop.variable][1], stop[1] - 1)
        if start[0] == start[1] and step[0] == step[1]:
            least += (start[0] - least) % step[0]
            most -= (most - start[0]) % step[0]
        if least > most:
            return False
        box[loop.variable] = known[loop.variable] = least, most
    return True


def _halves(box: Box, in_goal: frozenset[Term]) -> list[Box]:
    """Splits what the goal reads first; the rest only decides whether that point is reached."""
    wide = [leaf for leaf, (least, most) in box.items() if least < most]
    if not wide:
        return []
    leaf = max(
        wide, key=lambda v: (v in in_goal, v in in_goal or v.op != LOOP, box[v][1] - box[v][0])
    )
    least, most = box[leaf]
    middle = (least + most) // 2
    return [box | {leaf: (middle + 1, most)}, box | {leaf: (least, middle)}]


def describe(check: LaunchCheck, violation: Violation, kernel: str) -> str:
    _, _, step, span = check.goal
    where = f"{kernel}: {check.array}, axis {check.axis}"
    if any(leaf.op == BLOCK for leaf in check.leaves):
        where += f", in block {violation.block}"
    if violation.tile is None:
        return f"{where}: the tile index is undefined; is there a division by zero?"
    tiles = max((violation.extent - span) // step + 1, 0)
    return (
        f"{where}: tile index {violation.tile} is out of range: an extent of {violation.extent} "
        f"holds {tiles} {'whole ' * (span > 1)}tile{'s' * (tiles != 1)} at a step of {step}"
    )
