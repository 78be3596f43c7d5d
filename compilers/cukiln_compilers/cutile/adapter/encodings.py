"""How Tile IR bytecode encodes seven attributes: each value is its position, from 0.

A frontend that disagreed would write bytecode that assembles, and means something else.
"""

from cuda.tile._bytecode import encodings

ENCODINGS = {
    "comparison predicate": (
        "equal",
        "not_equal",
        "less_than",
        "less_than_or_equal",
        "greater_than",
        "greater_than_or_equal",
    ),
    "comparison ordering": ("unordered", "ordered"),
    "signedness": ("unsigned", "signed"),
    "rounding mode": (
        "nearest_even",
        "zero",
        "negative_inf",
        "positive_inf",
        "approx",
        "full",
        "nearest_int_to_zero",
        "nearest_away",
    ),
    "overflow": ("none", "no_signed_wrap", "no_unsigned_wrap", "no_wrap"),
    "memory ordering": ("weak", "relaxed", "acquire", "release", "acq_rel"),
    "memory scope": ("tl_blk", "device", "sys"),
}


_ENUMS = {
    "comparison predicate": "ComparisonPredicate",
    "comparison ordering": "ComparisonOrdering",
    "signedness": "Signedness",
    "rounding mode": "RoundingMode",
    "overflow": "IntegerOverflow",
    "memory ordering": "MemoryOrderingSemantics",
    "memory scope": "MemoryScope",
}
_SPELLED_OUT = {"nsw": "no_signed_wrap", "nuw": "no_unsigned_wrap", "nw": "no_wrap"}


def encoding_mismatches() -> list[str]:
    mismatches = []
    for attribute, names in ENCODINGS.items():
        members = getattr(encodings, _ENUMS[attribute]).__members__.items()
        theirs = {_SPELLED_OUT.get(n.lower(), n.lower()): member.value[0] for n, member in members}
        ours = {name: code for code, name in enumerate(names)}
        mismatches += [
            f"{attribute} {name} is {theirs.get(name, 'absent')}, not {ours.get(name, 'absent')}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]
    return mismatches
