"""What a kernel's IR no longer shows, and the reason for a miss should name. No key holds it."""

import hashlib
from typing import Any

import triton
import triton.language as tl

from cukiln_core.values import Json

_MAX_CONSTANTS, _MAX_SHOWN = 200, 60


def facts_of(source: Any) -> Json:
    """Gives a hash of the kernel's own text, and the value of each `constexpr` by its name."""
    if not (
        isinstance(source, triton.compiler.ASTSource) and isinstance(source.fn, triton.JITFunction)
    ):
        return None
    function = source.fn
    values = {
        name: value
        for (name, _), (value, _) in function.used_global_vals.items()
        if isinstance(value, tl.constexpr)
    }
    for (position, *members), value in source.constants.items():
        values[function.arg_names[position] + "".join(f"[{at}]" for at in members)] = value
    constants = {
        name[:_MAX_SHOWN]: _shown(values[name])[:_MAX_SHOWN] for name in [*values][:_MAX_CONSTANTS]
    }
    return {
        "text": hashlib.sha256(ascii(function.src).encode()).hexdigest(),
        "constants": constants,
    }


def _shown(value: Any) -> str:
    """Calls none of the program's code, whose `repr` could do anything."""
    if isinstance(value, tl.constexpr):
        return _shown(value.value)
    if type(value) is tuple:
        return f"({', '.join(map(_shown, value))})"
    if type(value) is tl.dtype:
        return str(value)
    if isinstance(value, triton.JITFunction):
        return str(value.fn.__name__)
    is_plain = value is None or type(value) in (bool, int, float, str)
    return ascii(value) if is_plain else type(value).__name__
