"""The range of values that a term can take. Exact when every leaf has one value."""

import operator
from collections.abc import Callable

from cukiln_compilers.checks.terms import BLOCK, CONSTANT, EXTENT, GRID, TYPE_RANGES, Term, wrapped

Interval = tuple[int, int]
_MAX_BLOCKS = 2**31 - 1


def interval_of(term: Term, known: dict[Term, Interval]) -> Interval:
    """Gives the least and the greatest value of a term.

    `known` gives leaves their ranges, and collects what is worked out on the way.
    """
    if (found := known.get(term)) is None:
        found = (
            _fitted(before_wrapping(term, known), term.type) if term.args else _any_value_of(term)
        )
        known[term] = found
    return found


def before_wrapping(term: Term, known: dict[Term, Interval]) -> Interval | None:
    """Gives the exact result of the term's outermost operation. None if that may be undefined."""
    return _RULES[term.op](*[interval_of(arg, known) for arg in term.args])


def _any_value_of(leaf: Term) -> Interval:
    least, most = TYPE_RANGES[leaf.type]
    if leaf.op == CONSTANT:
        return leaf.value, leaf.value
    ranges = {EXTENT: (0, most), BLOCK: (0, _MAX_BLOCKS - 1), GRID: (1, _MAX_BLOCKS)}
    return ranges.get(leaf.op, (least, most))


def _fitted(exact: Interval | None, type: str) -> Interval:
    """Gives an exact range as the type holds it.

    That is the type's whole range if only a part wraps.
    """
    if exact is not None:
        least = wrapped(exact[0], type)
        if (most := least + exact[1] - exact[0]) <= TYPE_RANGES[type][1]:
            return least, most
    return TYPE_RANGES[type]


def _at_corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _divided(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval | None:
    return None if b[0] <= 0 <= b[1] else _at_corners(function, a, b)


def _mod(a: Interval, b: Interval) -> Interval | None:
    if b[0] <= 0 <= b[1]:
        return None
    if b[0] == b[1] and a[0] // b[0] == a[1] // b[0]:
        return a[0] % b[0], a[1] % b[0]
    if b[1] < 0:
        return b[0] + 1, 0
    return 0, b[1] - 1 if a[0] < 0 else min(a[1], b[1] - 1)


def _bitwise(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval | None:
    if a[0] == a[1] and b[0] == b[1]:
        return function(a[0], b[0]), function(a[0], b[0])
    if function is operator.and_ and max(a[0], b[0]) >= 0:
        return 0, min(most for least, most in (a, b) if least >= 0)
    if min(a[0], b[0]) < 0:
        return None
    least = max(a[0], b[0]) if function is operator.or_ else 0
    return least, (1 << max(a[1], b[1]).bit_length()) - 1


def _equal(a: Interval, b: Interval) -> Interval:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    if condition[0] == condition[1]:
        return a if condition[0] else b
    return min(a[0], b[0]), max(a[1], b[1])


_RULES: dict[str, Callable[..., Interval | None]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _at_corners(operator.mul, a, b),
    "floordiv": lambda a, b: _divided(operator.floordiv, a, b),
    "cdiv": lambda a, b: _divided(lambda x, y: -(-x // y), a, b),
    "mod": _mod,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "and": lambda a, b: _bitwise(operator.and_, a, b),
    "or": lambda a, b: _bitwise(operator.or_, a, b),
    "xor": lambda a, b: _bitwise(operator.xor, a, b),
    "lt": lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1])),
    "le": lambda a, b: (int(a[1] <= b[0]), int(a[0] <= b[1])),
    "eq": _equal,
    "ne": lambda a, b: (1 - _equal(a, b)[1], 1 - _equal(a, b)[0]),
    "where": _where,
    "cast": lambda a: a,
}
