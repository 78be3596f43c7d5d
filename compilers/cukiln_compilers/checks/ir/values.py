"""Gives each integer scalar of the IR a term, and each pointer the name of its array."""

from collections import ChainMap
from typing import Any

import cuda.tile as ct

from cukiln_compilers.checks.terms import (
    BLOCK,
    CONSTANT,
    GRID,
    OPAQUE,
    TYPE_RANGES,
    Term,
    apply,
    cast,
    constant,
    where,
)

DTYPES = {"u1": ct.bool_} | {
    f"{sign[0]}{bits}": getattr(ct, f"{sign}{bits}")
    for sign in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
_TYPES = {dtype: name for name, dtype in DTYPES.items()}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "cdiv", "min", "max")
_ASSUMPTIONS = ("assume_bounded", "assume_div_by")
_SWAPPED_COMPARISONS = {"gt": "lt", "ge": "le"}
# A larger term is left to the device: it would be slow to compare, to send and to evaluate.
_MAX_TERM = 400
CHOSEN_LATER = "(an array chosen at run time)"


def is_slicing(op: Any) -> bool:
    return bool(op and op.op == "pointer_offset" and op.result_var.get_type().shape == ())


def type_of(var: Any) -> str | None:
    """Names the type of an integer or boolean scalar, and gives None for anything else."""
    kind = var.get_type()
    return _TYPES.get(kind.dtype) if getattr(kind, "shape", None) == () else None


class Values:
    def __init__(self) -> None:
        self._terms: dict[str, Term] = {}
        self._producers: dict[str, Any] = {}
        self._array_names: dict[str, str] = {}
        # The variables in scope, by the term that each holds.
        self.visible: ChainMap[Term, Any] = ChainMap()

    def term(self, var: Any) -> Term:
        return self._terms[var.name]

    def producer(self, var: Any) -> Any:
        """Gives the operation that made `var`, seen through assumptions. None for a parameter."""
        while (op := self._producers.get(var.name)) and op.op in _ASSUMPTIONS:
            var = op.x
        return op

    def define(self, var: Any, term: Term | None = None) -> None:
        if type := type_of(var):
            if term is None or term.size > _MAX_TERM:
                term = Term(OPAQUE, type, value=var.name)
            self._terms[var.name] = term
            self.visible.setdefault(term, var)

    def name_array(self, pointer: Any, name: str) -> None:
        self._array_names[pointer.name] = name

    def array_name(self, var: Any) -> str:
        """Follows a view or a pointer back to the parameter that it came from."""
        while var.name not in self._array_names:
            op = self._producers.get(var.name)
            if op is None or op.nested_blocks or op.op == "raw_where" or not list(op.all_inputs()):
                return CHOSEN_LATER
            if op.op == "get_array_list_item":
                return f"{self.array_name(op.partition_view)}[…]"
            var = next(op.all_inputs())
        return self._array_names[var.name]

    def read(self, op: Any) -> None:
        """Defines the results of an operation whose blocks, if it has any, have been read."""
        for position, result in enumerate(op.result_vars):
            self._producers[result.name] = op
            if type := type_of(result):
                self.define(result, self._term_of(op, position, type))

    def tiling(self, view: Any) -> list[tuple[Any, int, int, int]] | None:
        """Gives the extent's variable, array axis, tile size and step of each index of a view."""
        made, kind = self.producer(view), view.get_type()
        if not (made and made.op in ("make_partition_view", "make_strided_view")):
            return None
        extents = self.producer(made.tensor_view).shape
        steps = getattr(kind, "traversal_steps", kind.tile_shape)
        tiling = zip(kind.order, kind.tile_shape, steps, strict=True)
        return [(extents[axis], axis, size, step) for axis, size, step in tiling]

    def _term_of(self, op: Any, position: int, type: str) -> Term | None:
        if op.op == "num_tiles" and (tiling := self.tiling(op.view)):
            extent, _, _, step = tiling[position]
            return cast(apply("cdiv", self.term(extent), step), type)
        if op.op == "ifelse":
            ends = [block[-1] for block in op.nested_blocks]
            chosen = [self.term(end.outputs[position]) for end in ends if end.op == "end_branch"]
            # A branch's own opaque values do not outlive it.
            leaves = (leaf for term in chosen for leaf in term.leaves if leaf.op == OPAQUE)
            if len(chosen) == 2 and all(leaf in self.visible for leaf in leaves):
                return where(self.term(op.cond), *chosen)
            return None
        if op.nested_blocks or not all(map(type_of, op.all_inputs())):
            return None
        return self._scalar_term(op, type, *map(self.term, op.all_inputs()))

    def _scalar_term(self, op: Any, type: str, *args: Term) -> Term | None:
        match op.op, str(getattr(op, "fn", "")):
            case "typed_const", _ if isinstance(op.value, int):
                return constant(op.value, type)
            case "tile_bid" | "tile_num_blocks" as name, _:
                return Term(BLOCK if name == "tile_bid" else GRID, type, value=op.axis)
            # An assumption is someone's promise, and proves nothing.
            case "assume_bounded" | "assume_div_by" | "assign", _:
                return args[0]
            case "tile_astype", _:
                return apply("ne", args[0], 0) if type == "u1" else cast(args[0], type)
            case "raw_binary_arith", name if name in _ARITHMETIC and not op.saturate:
                return None if type == "u1" else _arithmetic(name, *args)
            case "raw_binary_arith", "c_mod" if type.startswith("u"):
                return apply("mod", *args)
            case "raw_binary_bitwise", name:
                return apply(name.rstrip("_"), *args)
            case "raw_bitwise_shift", name if _is_small_shift(args[1], type):
                return apply("mul" if name == "lshift" else "floordiv", args[0], 1 << args[1].value)
            case "raw_cmp", name if name in _SWAPPED_COMPARISONS:
                return apply(_SWAPPED_COMPARISONS[name], args[1], args[0])
            case "raw_cmp", name:
                return apply(name, *args)
            case "raw_where", _:
                return self._python_mod(op) or where(*args)
            case "unaryop", "invert":
                return apply("xor", args[0], -1)
            case "unaryop", "neg" if type != "u1":
                return apply("sub", constant(0, type), args[0])
        return None

    def _python_mod(self, op: Any) -> Term | None:
        """Recognizes Python's `%`, and gives its term.

        cuda-tile writes `a % b` as C's remainder and a correction, and only so.
        """
        remainder = self.producer(op.y)
        if getattr(remainder, "fn", None) != "c_mod":
            return None
        dividend, divisor = self.term(remainder.lhs), self.term(remainder.rhs)
        is_corrected = self.term(op.x) == apply("add", self.term(op.y), divisor)
        return apply("mod", dividend, divisor) if is_corrected and dividend.type[0] == "i" else None


def _arithmetic(name: str, left: Term, right: Term) -> Term:
    if name == "sub" and right.op == "mul":
        # `a - a // b * b`, whose two halves intervals could not relate.
        for quotient, divisor in (right.args, right.args[::-1]):
            if quotient == apply("floordiv", left, divisor):
                return apply("mod", left, divisor)
    return apply(name, left, right)


def _is_small_shift(amount: Term, type: str) -> bool:
    return amount.op == CONSTANT and 0 <= amount.value < TYPE_RANGES[type][1].bit_length()
