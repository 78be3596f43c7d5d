"""Python values as tagged JSON. None, booleans, integers and strings stand for themselves.

Anything else is an object with one member, whose name is the tag:

    {"float": "3ff0000000000000"}           IEEE 754 bits, so that NaN and -0.0 survive
    {"tuple": [...]}, {"list": [...]}
    {"library": "cuda.tile:float32"}        a name in cuda-tile or in Python itself
    {"function": 2}                         an index into the request's functions
    {"member": [0, "RED"]}                  an index into the request's enums, and a name
    {"namespace": {"TILE": 64}}             the attributes read from a user's module or class
    {"record": ["ArrayConstraint", {...}]}  one of cuda-tile's own descriptions, by field
"""

import json
import re

from cukiln_core.limits import MAX_VALUE_DEPTH
from cukiln_core.values import Json


def check_value(value: Json, depth: int = 0) -> Json:
    """Returns `value` if it is well formed, and raises ValueError with the cause if not."""
    if depth > MAX_VALUE_DEPTH:
        raise ValueError(f"values may be nested at most {MAX_VALUE_DEPTH} deep")
    for inner in _inner_values(value):
        check_value(inner, depth + 1)
    return value


def _inner_values(value: Json) -> list[Json]:
    if value is None or isinstance(value, bool | int | str):
        return []
    match list(value.items()) if isinstance(value, dict) else None:
        case [("float", str(bits))] if re.fullmatch("[0-9a-f]{16}", bits):
            return []
        case [("library", str()) | ("function", int()) | ("member", [int(), str()])]:
            return []
        case [("tuple" | "list", list(items))]:
            return items
        case [("namespace", dict(fields)) | ("record", [str(), dict(fields)])]:
            return list(fields.values())
    raise ValueError(f"not a tagged value: {json.dumps(value)[:80]}")
