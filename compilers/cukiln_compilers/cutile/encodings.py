"""How Tile IR bytecode encodes seven attributes: each value is its position, from 0.

A frontend that disagreed would write bytecode that assembles, and means something else.
"""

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
