"""The ladder itself, from the top: one function for each rung."""

import contextlib
import functools
from collections.abc import Callable

from cukiln_compilers.checks import search
from cukiln_compilers.checks.goals import Goal, LaunchCheck, Loop
from cukiln_compilers.checks.intervals import interval_of
from cukiln_compilers.checks.ladder.accesses import Access, Assertion, Refusal, Verdict
from cukiln_compilers.checks.ladder.advice import advise
from cukiln_compilers.checks.ladder.hoisting import hoist
from cukiln_compilers.checks.ladder.prover import Prover
from cukiln_compilers.checks.policy import Policy
from cukiln_compilers.checks.terms import (
    BLOCK,
    CONSTANT,
    LOOP,
    OPAQUE,
    Term,
    constant,
    without_casts,
)

_ENDLESS_EXTENT = constant(2**63 - 1)


class Ladder:
    """Takes the accesses of one kernel in program order, and collects their launch checks."""

    def __init__(
        self, kernel: str, policy: Policy, preconditions: tuple[Term, ...], is_debug: bool
    ) -> None:
        self._kernel = kernel
        self._policy = policy
        self._preconditions = preconditions
        self._no_hoisting = "Debug mode" if is_debug else ""
        if policy.disable_hoisting:
            self._no_hoisting = "hoisting is off"
        self._prover: Callable[..., Prover] = functools.cache(Prover)
        self._launch_checked: dict[Goal, list[tuple[tuple[int, ...], Verdict]]] = {}
        self.launch_checks: list[LaunchCheck] = []

    def decide(self, access: Access) -> Verdict:
        """Gives the verdict of the first rung that decides. Raises Refusal for a compile error."""
        if self._policy.force_device_checks and not access.bounded:
            return Verdict(None, "CUTILE_FORCE_DEVICE_CHECKS is set", Assertion())
        return (
            self._provenance(access)
            or self._static_fold(access)
            or self._declared_facts(access)
            or self._launch_hoist(access)
            or self._residual(access)
        )

    def _provenance(self, access: Access) -> Verdict | None:
        goal, loop = access.goal, _loop_of(access)
        if not loop or goal.span > 1 or _tiles_counted_by(loop.stop) != (goal.extent, goal.step):
            return None
        if interval_of(loop.start, {})[0] < 0 or interval_of(loop.step, {})[0] <= 0:
            return None
        return Verdict(1, "iterates this axis")

    def _static_fold(self, access: Access) -> Verdict | None:
        place = access.place
        if self._prover(place.loops, place.facts).proves(access.goal):
            return Verdict(2, "proven")
        if not (check := _launch_check_for(access)):
            return None
        is_closed = all(leaf.op == LOOP for leaf in check.leaves)
        # With an extent that only the launch knows, a negative index is still certain to fail.
        goal = check.goal if is_closed else check.goal._replace(extent=_ENDLESS_EXTENT)
        if all(leaf.op == LOOP for leaf in check._replace(goal=goal).leaves):
            with contextlib.suppress(search.Undecided):
                if violation := search.find_violation(check._replace(goal=goal), {}):
                    if is_closed:
                        raise Refusal(search.describe(check, violation, self._kernel))
                    raise Refusal(f"{self._name(access)}: tile index {violation.tile} is negative")
                if is_closed:
                    return Verdict(2, "proven")
        if without_casts(access.goal.tile).op == BLOCK and not access.bounded:
            return self._at_launch(access, check, Verdict(2, "the grid must fit, at launch"))
        return None

    def _declared_facts(self, access: Access) -> Verdict | None:
        facts = self._preconditions + access.place.facts
        if self._preconditions and self._prover(access.place.loops, facts).proves(access.goal):
            return Verdict(3, "follows from `requires`")
        return None

    def _launch_hoist(self, access: Access) -> Verdict | None:
        if access.bounded and any(leaf.op in (BLOCK, LOOP) for leaf in access.goal.tile.leaves):
            return None
        if check := _launch_check_for(access):
            return self._at_launch(access, check, Verdict(4, "checked at launch"))
        return self._checked_earlier(access)

    def _residual(self, access: Access) -> Verdict:
        assertion, obstacle = self._on_device(access)
        why = "; ".join(filter(None, (_why_undecided(access), obstacle)))
        if access.bounded or self._policy.deny_in_kernel_checks:
            rule = "a bounded view takes" if access.bounded else "deny_in_kernel_checks allows"
            raise Refusal(
                f"{self._name(access)}: {why}, and {rule} no check on the device. "
                f"{advise(access, self._preconditions)}"
            )
        return Verdict(5, why, assertion)

    def _at_launch(self, access: Access, check: LaunchCheck, verdict: Verdict) -> Verdict:
        if self._checked_earlier(access):
            return verdict
        self._launch_checked.setdefault(access.goal, []).append((access.place.blocks, verdict))
        if not any(known[2:] == check[2:] for known in self.launch_checks):
            self.launch_checks.append(check)
        if self._policy.verified_at_launch:
            return verdict
        return verdict._replace(assertion=self._on_device(access)[0])

    def _checked_earlier(self, access: Access) -> Verdict | None:
        """Gives the verdict of a launch check of this goal that every way here has passed."""
        for blocks, verdict in self._launch_checked.get(access.goal, []):
            if access.place.blocks[: len(blocks)] == blocks:
                return verdict
        return None

    def _on_device(self, access: Access) -> tuple[Assertion, str]:
        if self._no_hoisting:
            return Assertion(), self._no_hoisting if access.place.frames else ""
        return hoist(access.goal, access.place.frames)

    def _name(self, access: Access) -> str:
        return f"{self._kernel}: {access.array}, axis {access.axis}"


def _loop_of(access: Access) -> Loop | None:
    variable = without_casts(access.goal.tile)
    return next((loop for loop in access.place.loops if loop.variable == variable), None)


def _tiles_counted_by(count: Term) -> tuple[Term, int] | None:
    """Gives the extent and the step, if `count` is a number of tiles."""
    # A 64-bit array's count is cut to 32 bits, which can only lower it.
    count = count.args[0] if (count.op, count.type) == ("cast", "i32") else count
    if count.op == "cdiv" and count.args[1].op == CONSTANT:
        return count.args[0], count.args[1].value
    return None


def _launch_check_for(access: Access) -> LaunchCheck | None:
    check = LaunchCheck(access.array, access.axis, access.goal, access.place.loops)
    is_known = not any(leaf.op == OPAQUE for leaf in check.leaves)
    return check if is_known and not access.place.conditional else None


def _why_undecided(access: Access) -> str:
    goal, loop = access.goal, _loop_of(access)
    if access.bounded and loop and _tiles_counted_by(loop.stop):
        return f"the index came from another dimension, which has {loop.stop!r} tiles"
    for what, term in (("index", goal.tile), ("array's extent", goal.extent)):
        if any(leaf.op == OPAQUE for leaf in term.leaves):
            return f"the {what} is known only on the device"
    if access.place.conditional:
        return f"the access is conditional ({access.place.conditional})"
    if access.bounded:
        return "the index is not proven to be in range"
    return "a loop's bounds are known only on the device"
