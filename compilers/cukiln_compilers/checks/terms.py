"""Integer expressions that wrap as the device's do. A comparison has the type "u1"."""

from collections.abc import Callable
from typing import Any

from cukiln_core.values import Json

# Leaves, and what their `value` holds.
CONSTANT = "constant"  # the number
EXTENT = "extent"  # a parameter's name and an axis
SCALAR = "scalar"  # a parameter's name
GRID = "grid"  # an axis
BLOCK = "block"  # an axis
LOOP = "loop"  # a number for the loop
OPAQUE = "opaque"  # a name: loaded from memory, carried by a loop, or too involved

TYPE_RANGES: dict[str, tuple[int, int]] = {
    **{f"u{bits}": (0, 2**bits - 1) for bits in (1, 8, 16, 32, 64)},
    **{f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
COMPARISONS = ("lt", "le", "eq", "ne")
_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "floordiv": "//",
    "mod": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
}


class Term:
    """An immutable expression that is equal by structure.

    It is not a dataclass, which would hash the whole tree anew.
    """

    __slots__ = ("_hash", "args", "leaves", "op", "size", "type", "value")

    def __init__(self, op: str, type: str, *args: "Term", value: Any = None) -> None:
        self.op, self.type, self.args, self.value = op, type, args, value
        self._hash = hash((op, type, args, value))
        self.size: int = 1 + sum(arg.size for arg in args)
        own = [] if args or op == CONSTANT else [self]
        self.leaves: frozenset[Term] = frozenset(own).union(*(arg.leaves for arg in args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Term)
            and self._hash == other._hash
            and (self.op, self.type, self.value) == (other.op, other.type, other.value)
            and self.args == other.args
        )

    def __repr__(self) -> str:
        """Spells it as a user would write it."""
        if self.op == "cast":
            return repr(self.args[0])
        if self.op in _SYMBOLS:
            return f" {_SYMBOLS[self.op]} ".join(map(self._operand, self.args))
        if self.args:
            return f"{self.op}({', '.join(map(repr, self.args))})"
        if self.op == EXTENT:
            return f"{self.value[0]}.shape[{self.value[1]}]"
        return str(self.value) if self.op in (CONSTANT, SCALAR) else f"{self.op}({self.value})"

    def _operand(self, arg: "Term") -> str:
        is_compound = without_casts(arg).op in _SYMBOLS and self.op not in COMPARISONS
        return f"({arg!r})" if is_compound else repr(arg)

    def replacing(self, replace: Callable[["Term"], "Term"]) -> "Term":
        """Gives a copy with `replace` applied to each leaf that is not a constant."""
        if not self.leaves:
            return self
        if not self.args:
            return replace(self)
        return Term(self.op, self.type, *(arg.replacing(replace) for arg in self.args))

    def to_json(self) -> Json:
        if self.args:
            return [self.op, self.type, *(arg.to_json() for arg in self.args)]
        return [self.op, self.type, *(self.value if self.op == EXTENT else [self.value])]

    @classmethod
    def from_json(cls, sent: Json) -> "Term":
        op, type, *rest = sent
        if isinstance(rest[0], list):
            return cls(op, type, *map(cls.from_json, rest))
        return cls(op, type, value=tuple(rest) if op == EXTENT else rest[0])


def wrapped(number: int, type: str) -> int:
    least, most = TYPE_RANGES[type]
    return (number - least) % (most - least + 1) + least


def constant(number: int, type: str = "i64") -> Term:
    return Term(CONSTANT, type, value=wrapped(int(number), type))


def apply(op: str, left: Term, right: Term | int) -> Term:
    right = constant(right, left.type) if isinstance(right, int) else right
    return Term(op, "u1" if op in COMPARISONS else left.type, left, right)


def cast(term: Term, type: str = "i64") -> Term:
    if term.type == type:
        return term
    return constant(term.value, type) if term.op == CONSTANT else Term("cast", type, term)


def where(condition: Term, if_true: Term, if_false: Term) -> Term:
    return Term("where", if_true.type, condition, if_true, if_false)


def negation(condition: Term) -> Term:
    return apply("xor", condition, 1)


def without_casts(term: Term) -> Term:
    """Strips the casts that keep every value."""
    while term.op == "cast":
        (least, most), (inner_least, inner_most) = (TYPE_RANGES[t.type] for t in (term, *term.args))
        if inner_least < least or inner_most > most:
            break
        term = term.args[0]
    return term
