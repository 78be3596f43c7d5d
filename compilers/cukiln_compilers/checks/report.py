"""Where each axis of each access is checked, and why."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cukiln_compilers.checks.goals import LaunchCheck
from cukiln_compilers.checks.terms import Term
from cukiln_core.values import Json

# From the best to the worst.
Placement = Literal["discharged", "hoisted", "in_place", "unchecked"]
_RUNG_NAMES = {1: "provenance", 2: "static", 3: "declared", 4: "launch", 5: "residual"}


class AxisCheck(NamedTuple):
    file: str
    line: int
    array: str
    axis: int | None  # None for an access through pointers, which has no axes
    rung: int | None  # None for what the ladder does not cover, and for a forced check
    placement: Placement
    why: str
    called_from: int | None  # the kernel's own line, for an access in a helper


@dataclass(frozen=True, repr=False)
class CheckReport:
    """Counts one for each axis of each access in the source. Prints as a table."""

    kernel: str
    axes: tuple[AxisCheck, ...]

    @property
    def discharged(self) -> int:
        """Counts the checks that are proven, or made once at launch."""
        return self._count("discharged")

    @property
    def hoisted(self) -> int:
        """Counts the checks that are asserted on the device, before a loop."""
        return self._count("hoisted")

    @property
    def in_place(self) -> int:
        """Counts the checks that are asserted on the device, at the access."""
        return self._count("in_place")

    @property
    def unchecked(self) -> int:
        """Counts the accesses that the ladder does not cover."""
        return self._count("unchecked")

    def _count(self, placement: Placement) -> int:
        return sum(axis.placement == placement for axis in self.axes)

    def __repr__(self) -> str:
        rows = [("line", "array", "axis", "rung", "check", "why"), *map(_cells, self.axes)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        counts = (
            f"{self.kernel}: {self.discharged} discharged, {self.hoisted} hoisted, "
            f"{self.in_place} in place, {self.unchecked} unchecked"
        )
        return "\n".join([counts, *table])


def _cells(axis: AxisCheck) -> tuple[str, ...]:
    caller = f" from {axis.called_from}" if axis.called_from else ""
    return (
        f"{os.path.basename(axis.file)}:{axis.line}{caller}",
        axis.array,
        "-" if axis.axis is None else str(axis.axis),
        f"{axis.rung} {_RUNG_NAMES[axis.rung]}" if axis.rung else "-",
        axis.placement.replace("_", " "),
        axis.why,
    )


class LaunchPlan(NamedTuple):
    """What must be verified before a cubin built for `cukiln.launch` may run."""

    preconditions: tuple[Term, ...]
    checks: tuple[LaunchCheck, ...]


class Findings(NamedTuple):
    """All that the ladder says about one signature. It is stored in the frontend's entry."""

    report: CheckReport
    plan: LaunchPlan

    def to_json(self) -> Json:
        return {
            "kernel": self.report.kernel,
            "axes": self.report.axes,
            "preconditions": [term.to_json() for term in self.plan.preconditions],
            "launch_checks": [check.to_json() for check in self.plan.checks],
        }

    @classmethod
    def from_json(cls, sent: Json, real_paths: dict[str, str]) -> "Findings":
        axes = (AxisCheck(real_paths.get(file, file), *rest) for file, *rest in sent["axes"])
        plan = LaunchPlan(
            tuple(map(Term.from_json, sent["preconditions"])),
            tuple(map(LaunchCheck.from_json, sent["launch_checks"])),
        )
        return cls(CheckReport(sent["kernel"], tuple(axes)), plan)
