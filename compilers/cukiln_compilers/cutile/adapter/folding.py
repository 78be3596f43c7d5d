"""Notes the frontend's calls to the C library, in folded constants and static expressions."""

import ast
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import cuda.tile as ct
from cuda.tile._ir import arithmetic_ops
from cuda.tile._passes import ast2hir

from cukiln_compilers.cutile.adapter.frontend import swapped
from cukiln_compilers.cutile.adapter.versions import compiler_lock
from cukiln_compilers.cutile.rounding import FUNCTIONS, describe_call

# No kernel can spell this name, so none can hide it.
_POWER = "<power>"
# The frontend's operations that are powers, and the base and exponent of each.
_POWERS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "exp2": lambda x: (2, x),
    "rsqrt": lambda x: (x, -0.5),
}


@contextlib.contextmanager
def noting_library_calls() -> Iterator[dict[tuple[str, ...], None]]:
    """Yields a dictionary whose keys become the frontend's calls to the C library.

    Each call is made once more beside the frontend's own, whose result stays as it is.
    """
    calls: dict[tuple[str, ...], None] = {}
    stock_binary = arithmetic_ops._binary_arithmetic_tensorlike

    def note(name: str, *operands: Any) -> None:
        numbers = [*map(_constant_in, operands)]
        if name in _POWERS:
            name, numbers = "pow", [*_POWERS[name](*numbers)]
        if name in FUNCTIONS and all(isinstance(each, int | float) for each in numbers):
            calls.update(dict.fromkeys(filter(None, [describe_call(name, numbers)])))

    def unary(name: str, stock: Callable[[Any], Any], x: Any) -> Any:
        note(name, x)
        return stock(x)

    def binary(name: str, x: Any, y: Any, *options: Any) -> Any:
        note(name, x, y)
        return stock_binary(name, x, y, *options)

    def power(x: Any, y: Any) -> Any:
        note("pow", x, y)
        return x**y

    table = {
        name: dataclasses.replace(stock, impl=functools.partial(unary, name, stock.impl))
        for name, stock in arithmetic_ops.UNARYOP_REGISTRY.items()
    }
    static = functools.partial(_lower_static, ast2hir._call_static_eval, power)
    with (
        compiler_lock(),
        swapped(arithmetic_ops, UNARYOP_REGISTRY=table, _binary_arithmetic_tensorlike=binary),
        swapped(ast2hir, _call_static_eval=static),
    ):
        yield calls


def _constant_in(operand: Any) -> Any:
    if isinstance(operand, ct.Tile) and (variable := arithmetic_ops.sym2var(operand)).is_constant():
        return variable.get_constant()
    return operand


def _lower_static(
    stock: Any, power: Any, expression: ast.expr, kind: Any, context: Any, **options: Any
) -> Any:
    rewritten = ast.fix_missing_locations(_PowersAsCalls().visit(copy.deepcopy(expression)))
    with swapped(context, frozen_globals={**context.frozen_globals, _POWER: power}):
        return stock(rewritten, kind, context, **options)


class _PowersAsCalls(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        call = ast.Call(ast.Name(_POWER, ast.Load()), [node.left, node.right], [])
        return ast.copy_location(call, node)
