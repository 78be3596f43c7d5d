"""Constants that the frontend computes with the C library, which may round otherwise elsewhere.

A source entry lists each such call with its result. A client uses the entry only if it gets the
same results itself.
"""

import math
import operator
from collections.abc import Callable

from cukiln_core.values import Json, float_from_bits, float_to_bits

FUNCTIONS: dict[str, Callable[..., object]] = {"pow": operator.pow} | {
    name: getattr(math, name)
    for name in ("atan2", "cos", "cosh", "exp", "log", "log2", "sin", "sinh", "tan", "tanh")
}


def describe_call(name: str, *numbers: float) -> tuple[str, ...]:
    """`numbers` are the arguments, and then the result."""
    return name, *map(float_to_bits, numbers)


def rounds_alike(calls: Json) -> bool:
    return all(map(_gives_the_same, calls))


def _gives_the_same(call: Json) -> bool:
    try:
        name, *arguments, result = call
        ours = FUNCTIONS[name](*map(float_from_bits, arguments))
    except (ArithmeticError, KeyError, ValueError):
        return False
    return isinstance(ours, float) and float_to_bits(ours) == result
