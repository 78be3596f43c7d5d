"""Compares the installed frontend's attribute encodings with the table."""

from cuda.tile._bytecode import encodings

from cukiln_compilers.cutile.encodings import ENCODINGS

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
