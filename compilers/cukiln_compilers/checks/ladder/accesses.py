"""What the ladder is told about an access, and what it answers."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from cukiln_compilers.checks.goals import Goal, Loop
from cukiln_compilers.checks.terms import Term


@dataclass(frozen=True, eq=False)
class Frame:
    """A `for` loop that encloses an access."""

    loop: Loop
    visible: Container[Term]  # what has been computed by the time the loop starts
    site: Any  # the adapter's handle on the point just before the loop


class Place(NamedTuple):
    """What is known at one point in the kernel."""

    facts: tuple[Term, ...] = ()  # conditions that hold here
    loops: tuple[Loop, ...] = ()  # every enclosing `for`, outermost first
    # The innermost of those, for as far out as each of their turns is sure to reach this point.
    frames: tuple[Frame, ...] = ()
    conditional: str = ""  # why this point may be skipped, if it may
    blocks: tuple[int, ...] = ()  # names the enclosing blocks


class Access(NamedTuple):
    """One axis of one access."""

    array: str
    axis: int
    goal: Goal
    place: Place
    bounded: bool


class Assertion(NamedTuple):
    """A device check, before `frame`'s loop; or with no frame, the goal itself at the access."""

    frame: Frame | None = None
    condition: Term | None = None


class Verdict(NamedTuple):
    rung: int | None
    why: str
    assertion: Assertion | None = None


class Refusal(Exception):
    """A compile error. The adapter adds the place in the source."""
