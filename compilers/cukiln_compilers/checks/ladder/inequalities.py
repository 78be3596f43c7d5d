"""Shows that linear inequalities over the integers contradict each other, by Fourier-Motzkin.

It may fail to find a contradiction that exists, which only costs a check. It never invents one.
"""

import math
from collections import Counter
from collections.abc import Iterable

# Coefficients by the number of their unknown. As an inequality, the sum is at least zero.
Linear = dict[int, int]
ONE = 0  # the unknown that carries the constant
_MAX_INEQUALITIES = 300

_Row = tuple[tuple[int, int], ...]


def combined(*parts: tuple[int, Linear], plus: int = 0) -> Linear:
    total = {ONE: plus}
    for factor, linear in parts:
        for unknown, coefficient in linear.items():
            total[unknown] = total.get(unknown, 0) + factor * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if coefficient}


def contradict(inequalities: Iterable[Linear]) -> bool:
    rows: dict[_Row, int] = {}
    if not all(_add(rows, inequality) for inequality in inequalities):
        return True
    while rows and len(rows) <= _MAX_INEQUALITIES:
        unknown = _cheapest_unknown(rows)
        bounds = [{**dict(row), ONE: rows.pop(row)} for row in list(rows) if unknown in dict(row)]
        for lower in (bound for bound in bounds if bound[unknown] > 0):
            for upper in (bound for bound in bounds if bound[unknown] < 0):
                if not _add(rows, combined((-upper[unknown], lower), (lower[unknown], upper))):
                    return True
    return False


def _add(rows: dict[_Row, int], inequality: Linear) -> bool:
    """Keeps the tightest of parallel inequalities. False for one that no numbers satisfy."""
    terms = sorted(item for item in inequality.items() if item[0] != ONE)
    if not terms:
        return inequality.get(ONE, 0) >= 0
    # Rounding the constant down is what the integers add to reasoning over the reals.
    divisor = math.gcd(*(coefficient for _, coefficient in terms))
    row = tuple((unknown, coefficient // divisor) for unknown, coefficient in terms)
    constant = inequality.get(ONE, 0) // divisor
    rows[row] = min(constant, rows.get(row, constant))
    return True


def _cheapest_unknown(rows: dict[_Row, int]) -> int:
    """Picks the unknown to eliminate next.

    One whose coefficients are all 1 or -1 loses nothing, so those go first.
    """
    lowers: Counter[int] = Counter()
    uppers: Counter[int] = Counter()
    scaled = set()
    for row in rows:
        for unknown, coefficient in row:
            (lowers if coefficient > 0 else uppers)[unknown] += 1
            if abs(coefficient) > 1:
                scaled.add(unknown)
    return min(lowers | uppers, key=lambda u: (u in scaled, lowers[u] * uppers[u], u))
