"""Finds a precondition that would clear a check, for the compile errors that name one."""

from collections.abc import Iterator

from cukiln_compilers.checks.ladder.accesses import Access
from cukiln_compilers.checks.ladder.prover import Prover
from cukiln_compilers.checks.terms import (
    CONSTANT,
    EXTENT,
    SCALAR,
    Term,
    apply,
    cast,
    constant,
    without_casts,
)


def advise(access: Access, preconditions: tuple[Term, ...]) -> str:
    """Suggests only what the prover has confirmed."""
    place = access.place
    for candidate in _candidates(access):
        can_be_written = all(leaf.op in (EXTENT, SCALAR) for t in candidate for leaf in t.leaves)
        facts = (*preconditions, *candidate, *place.facts)
        if can_be_written and Prover(place.loops, facts).proves(access.goal):
            return f"Declaring requires=[{', '.join(map(repr, candidate))}] would clear it"
    return (
        "No precondition over shapes and scalars was found to clear it: iterate over this axis's "
        "own tiles, or guard the access with `if 0 <= index < number_of_tiles`"
    )


def _candidates(access: Access) -> Iterator[tuple[Term, ...]]:
    tile, extent, step, span = access.goal
    extent, stops = cast(extent), {loop.variable: loop.stop for loop in access.place.loops}
    whole_tiles = [apply("eq", apply("mod", extent, step), 0)] if span > 1 else []
    if whole_tiles:
        yield (*whole_tiles,)
    count = without_casts(stops.get(without_casts(tile), tile))
    if without_casts(tile) in stops and count.op == "cdiv":
        yield (apply("le", cast(count.args[0]), extent), *whole_tiles)

    largest = cast(tile.replacing(lambda v: apply("sub", stops[v], 1) if v in stops else v))
    if largest.op == CONSTANT:
        reach = constant(largest.value * step + span)
    else:
        reach = apply("add", apply("mul", largest, step), span)
    yield (apply("le", reach, extent),)
    yield apply("le", constant(0), largest), apply("le", reach, extent)
