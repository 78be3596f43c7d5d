"""The check pass on one signature's IR."""

from typing import Any

from cukiln_compilers.checks.ir.findings import refusing_at
from cukiln_compilers.checks.ir.parameters import (
    Parameters,
    define_parameters,
    resolve_preconditions,
)
from cukiln_compilers.checks.ir.values import Values, is_slicing
from cukiln_compilers.checks.ir.walk import Walk
from cukiln_compilers.checks.ir.writer import Site
from cukiln_compilers.checks.ladder.accesses import Place
from cukiln_compilers.checks.ladder.rungs import Ladder
from cukiln_compilers.checks.policy import Policy
from cukiln_compilers.checks.report import CheckReport, Findings, LaunchPlan


def add_checks(
    body: Any, kernel: str, parameters: Parameters, policy: Policy, is_debug: bool
) -> Findings:
    values = Values()
    named = define_parameters(parameters, values)
    with refusing_at(body.loc):
        preconditions = resolve_preconditions(kernel, policy.requires, named)
    entry = Site(body.ctx, values.visible)
    for precondition in () if policy.verified_at_launch else preconditions:
        message = f"cuKiln: {kernel}: the precondition {precondition!r} is false"
        entry.require(precondition, message, body.loc)

    ladder = Ladder(kernel, policy, preconditions, is_debug)
    walk = Walk(kernel, ladder, values, has_slices=any(map(is_slicing, body.traverse())))
    walk.block(body, Place())
    body.operations = [*entry.operations, *body]
    plan = LaunchPlan(preconditions, tuple(ladder.launch_checks))
    return Findings(CheckReport(kernel, walk.rows.all()), plan)
