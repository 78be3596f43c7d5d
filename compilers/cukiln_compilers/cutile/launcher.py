"""Verifies a kernel's launch checks on the host, once for each shape, for `cukiln.launch`.

cuda-tile does not say which specialization a launch will use, and each may have its own plan. So
there is one kernel object for each plan, and it refuses to compile a specialization that has
another. Whatever such an object runs, the plan that was verified for it is the right one.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cukiln_compilers.checks.report import LaunchPlan
from cukiln_compilers.checks.search import Undecided
from cukiln_compilers.checks.terms import EXTENT
from cukiln_compilers.checks.verifying import arguments_read, verify
from cukiln_compilers.cutile.hook import compile_checked
from cukiln_core.errors import BoundsError

if TYPE_CHECKING:
    from cukiln_compilers.cutile.adapter.calls import KernelCall
    from cukiln_compilers.cutile.adapter.entry_points import Compiled

_MAX_REMEMBERED = 4096
UNREADABLE = (AttributeError, LookupError, TypeError)


class OtherPlan(Exception):
    """Ends a launch before it starts: the specialization that it needs has this plan."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan = plan


class Launcher:
    def __init__(self, kernel: Any) -> None:
        from cukiln_compilers.cutile.adapter import kernels

        self._kernel = kernel  # has its launch checks on the device
        self._name = kernels.name_of(kernel)
        self._parameters = kernels.parameter_names(kernel)
        self._constants = kernels.constant_positions(kernel)
        self._variants: dict[LaunchPlan | None, Any] = {}
        self._compiled: list[tuple[KernelCall, Compiled]] = []
        self._likely_plans: dict[str, LaunchPlan] = {}
        self._verified_launches = _VerifiedLaunches(frozenset(), frozenset(self._constants))
        self.look_up = self._verified_launches.look_up

    def launch(self, start: Callable[[Any], None], grid: Any, args: Any) -> None:
        # The plan of an earlier launch saves asking cuda-tile, but only its success is believed.
        plan, variant = None, self._variant(None)
        with contextlib.suppress(BoundsError, *UNREADABLE):
            plan = self._likely_plans[self._constants_of(args)]
            variant = self._verified(plan, grid, args)
        try:
            start(variant)
        except OtherPlan as other:
            plan = self._likely_plans[self._constants_of(args)] = other.plan
            variant = None
        if variant is None:
            assert plan is not None
            start(variant := self._verified(plan, grid, args))
        assert plan is not None
        self._remember(plan, grid, args, variant)

    def _constants_of(self, args: Any) -> str:
        return repr([args[position] for position in self._constants])

    def _verified(self, plan: LaunchPlan, grid: Any, args: Any) -> Any:
        try:
            verify(self._name, plan, grid, dict(zip(self._parameters, args, strict=False)))
        except Undecided:
            return self._kernel
        return self._variant(plan)

    def _variant(self, plan: LaunchPlan | None) -> Any:
        from cukiln_compilers.cutile.adapter import kernels

        def compile_if_planned(call: "KernelCall") -> "Compiled":
            compiled = next((made for known, made in self._compiled if known == call), None)
            if compiled is None:
                compiled = compile_checked(call.checked(verified_at_launch=True))
                self._compiled.append((call, compiled))
            if compiled.findings[0].plan != plan:
                raise OtherPlan(compiled.findings[0].plan)
            return compiled

        if plan not in self._variants:
            self._variants[plan] = kernels.compiled_by(self._kernel, compile_if_planned)
        return self._variants[plan]

    def _remember(self, plan: LaunchPlan, grid: Any, args: Any, variant: Any) -> None:
        memory, position, read = (
            self._verified_launches,
            self._parameters.index,
            arguments_read(plan),
        )
        arrays = {position(leaf.value[0]) for leaf in read if leaf.op == EXTENT}
        scalars = {position(leaf.value) for leaf in read if leaf.op != EXTENT}
        if not (arrays <= memory.arrays and scalars <= memory.scalars):
            self._verified_launches = memory = _VerifiedLaunches(
                memory.arrays | arrays, memory.scalars | scalars
            )
            self.look_up = memory.look_up
        with contextlib.suppress(*UNREADABLE):
            memory.keep(grid, args, variant)


class _VerifiedLaunches:
    """The kernel object for each grid and set of arguments that has passed."""

    def __init__(self, arrays: frozenset[int], scalars: frozenset[int]) -> None:
        self.arrays, self.scalars = arrays, scalars
        self._passed: dict[Any, Any] = {}
        # Generated, from integers alone, since a loop here would double the cost of a launch.
        parts = [f"args[{at}].shape" for at in arrays] + [f"args[{at}]" for at in scalars]
        key = f"(grid, {', '.join(parts)})"
        self._key = eval(f"lambda grid, args: {key}")
        self.look_up = eval(f"lambda grid, args: get({key})", {"get": self._passed.get})

    def keep(self, grid: Any, args: Any, variant: Any) -> None:
        if any(hasattr(args[at], "shape") for at in self.scalars):
            return  # an array where another specialization has a scalar must not be kept alive
        if len(self._passed) >= _MAX_REMEMBERED:
            self._passed.clear()
        self._passed[self._key(grid, args)] = variant
