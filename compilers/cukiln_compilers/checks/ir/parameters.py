"""Ties a kernel's parameters to the terms that a launch, and its preconditions, know them by."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukiln_compilers.checks.intervals import interval_of
from cukiln_compilers.checks.ir.values import Values, type_of
from cukiln_compilers.checks.ladder.accesses import Refusal
from cukiln_compilers.checks.terms import EXTENT, SCALAR, Term, cast, constant


class Parameters(NamedTuple):
    names: Sequence[str]
    variables: Sequence[Any]  # one for each name
    flat: Sequence[tuple[Any, ...]]  # the IR's own parameters, grouped by array, list or scalar


def define_parameters(parameters: Parameters, values: Values) -> dict[Any, Term]:
    """Gives the term for each name, and for each name and axis, that `requires` may use.

    An array inside a tuple or a list stays opaque: a launch does not look inside those.
    """
    named: dict[Any, Term] = {}
    terms: dict[str, Term] = {}
    for name, var in zip(parameters.names, parameters.variables, strict=True):
        own = {item.name for item in var.flatten_aggregate()}
        groups = [group for group in parameters.flat if group[0].name in own]
        is_array = hasattr(var.get_type(), "ndim") and var.is_aggregate()
        for group in groups:
            values.name_array(group[0], name if len(groups) == 1 else group[0].name[:-4])
        if is_array:
            for axis, extent in enumerate(var.get_aggregate().shape):
                raw, type = groups[0][1 + axis], str(type_of(extent))
                terms[raw.name] = named[name, axis] = Term(EXTENT, type, value=(name, axis))
                if extent.is_constant():
                    named[name, axis] = constant(extent.get_constant(), type)
                named[name, axis - var.get_type().ndim] = named[name, axis]
        elif var.is_constant() and isinstance(var.get_constant(), int):
            named[name] = constant(var.get_constant())
        elif scalar_type := type_of(var):
            terms[var.name] = named[name] = Term(SCALAR, scalar_type, value=name)
    for var in (var for group in parameters.flat for var in group):
        values.define(var, terms.get(var.name))
    return named


def resolve_preconditions(
    kernel: str, requires: Sequence[Term], named: dict[Any, Term]
) -> tuple[Term, ...]:
    """Gives the preconditions that are left for the launch to verify.

    Raises Refusal for a false one.
    """

    def resolve(leaf: Term) -> Term:
        if leaf.value not in named:
            kind = "an axis of an array" if leaf.op == EXTENT else "an integer"
            raise Refusal(f"{kernel}: `requires` reads {leaf!r}, which is not {kind} parameter")
        return cast(named[leaf.value])

    undecided = []
    for declared in requires:
        must_hold, may_hold = interval_of(resolved := declared.replacing(resolve), {})
        if not may_hold:
            raise Refusal(
                f"{kernel}: the precondition {declared!r} is false: it reads {resolved!r}"
            )
        if not must_hold:
            undecided.append(resolved)
    return tuple(undecided)
