"""Writes terms and asserts as IR operations."""

from collections.abc import Mapping
from typing import Any

from cuda.tile._ir import arithmetic_ops, core_ops, ops
from cuda.tile._ir.type import TileTy

from cukiln_compilers.checks.ir.values import DTYPES
from cukiln_compilers.checks.terms import BLOCK, COMPARISONS, CONSTANT, GRID, Term, apply

_BITWISE = {"and": "and_", "or": "or_", "xor": "xor"}


class Site:
    """A point between two operations, where checks can be added."""

    def __init__(self, context: Any, visible: Mapping[Term, Any]) -> None:
        self._context = context
        self._visible = visible
        self._written: dict[Term, Any] = {}
        self._asserted: set[Term] = set()
        self.operations: list[Any] = []

    def hold(self, term: Term, var: Any) -> None:
        """Has later checks read `term` from `var`."""
        self._written[term] = var

    def require(self, condition: Term, message: str, loc: Any) -> None:
        if condition not in self._asserted:
            self._asserted.add(condition)
            holds = self._variable(condition, loc)
            self.operations.append(
                ops.TileAssert(cond=holds, message=message, result_vars=(), loc=loc)
            )

    def _variable(self, term: Term, loc: Any) -> Any:
        if term not in self._written:
            self._written[term] = self._visible.get(term) or self._write(term, loc)
        return self._written[term]

    def _write(self, term: Term, loc: Any) -> Any:
        if term.op == "mod":
            multiple = apply("mul", apply("floordiv", *term.args), term.args[1])
            return self._variable(apply("sub", term.args[0], multiple), loc)
        operation, fields = _operation(term, *(self._variable(arg, loc) for arg in term.args))
        result = self._context.make_temp()
        result.set_type(TileTy(DTYPES[term.type], ()))
        self.operations.append(operation(**fields, result_vars=(result,), loc=loc))
        return result


def _operation(term: Term, *args: Any) -> tuple[Any, dict[str, Any]]:
    if term.op == CONSTANT:
        return core_ops.TypedConst, {"value": bool(term.value) if term.type == "u1" else term.value}
    if term.op in (BLOCK, GRID):
        return ops.TileBid if term.op == BLOCK else ops.TileNumBlocks, {"axis": term.value}
    if term.op == "cast":
        return arithmetic_ops.TileAsType, {"x": args[0]}
    if term.op == "where":
        return arithmetic_ops.RawWhereOperation, dict(zip(("cond", "x", "y"), args, strict=True))
    operands = dict(zip(("lhs", "rhs"), args, strict=True))
    if term.op in COMPARISONS:
        return arithmetic_ops.RawComparisonOperation, {"fn": term.op, **operands}
    if term.op in _BITWISE:
        return arithmetic_ops.RawBinaryBitwiseOperation, {"fn": _BITWISE[term.op], **operands}
    return arithmetic_ops.RawBinaryArithmeticOperation, {"fn": term.op, **operands}
