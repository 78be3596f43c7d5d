"""Constants that the frontend computes with the C library, which may round otherwise elsewhere.

A source entry lists each such call with its result. A client uses the entry only if it gets the
same results itself.
"""

import math
import operator
from collections.abc import Callable, Sequence

from cukiln_core.values import float_from_bits, float_to_bits

FUNCTIONS: dict[str, Callable[..., object]] = {"pow": operator.pow} | {
    name: getattr(math, name)
    for name in ("atan2", "cos", "cosh", "exp", "log", "log2", "sin", "sinh", "tan", "tanh")
}


def describe_call(name: str, arguments: Sequence[float]) -> tuple[str, ...] | None:
    """Gives its name, its arguments and its result.

    None if it gives no float, and so rounds nothing.
    """
    if name == "pow" and all(isinstance(each, int) for each in arguments) and arguments[1] >= 0:
        return None
    try:
        numbers = [*map(float, arguments)]
        result = FUNCTIONS[name](*numbers)
    except (ArithmeticError, ValueError):
        return None
    return (name, *map(float_to_bits, [*numbers, result])) if isinstance(result, float) else None


def rounds_alike(calls: Sequence[Sequence[str]]) -> bool:
    return all(
        name in FUNCTIONS
        and describe_call(name, [*map(float_from_bits, numbers[:-1])]) == (name, *numbers)
        for name, *numbers in calls
    )
