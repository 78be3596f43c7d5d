"""Notes the frontend's calls to the C library, in folded constants and static expressions."""

import ast
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from cuda.tile._ir import arithmetic_ops
from cuda.tile._passes import ast2hir

from cukiln_compilers.cutile.adapter.compiler_lock import compiler_lock
from cukiln_compilers.cutile.adapter.frontend import swapped
from cukiln_compilers.cutile.rounding import FUNCTIONS, describe_call

# No kernel can spell this name, so none can hide it.
_POWER = "<power>"


@contextlib.contextmanager
def noting_library_calls() -> Iterator[dict[tuple[str, ...], None]]:
    calls: dict[tuple[str, ...], None] = {}

    def noting(name: str) -> Callable[..., object]:
        def call(*arguments: Any) -> object:
            result = FUNCTIONS[name](*arguments)
            if type(result) is float and all(isinstance(x, int | float) for x in arguments):
                calls[describe_call(name, *map(_as_float, arguments), result)] = None
            return result

        return call

    ours, power = {name: noting(name) for name in FUNCTIONS}, noting("pow")
    ours |= {"ipow": power, "exp2": lambda x: power(2, x), "rsqrt": lambda x: power(x, -0.5)}
    tables = {
        table: {
            name: dataclasses.replace(stock, impl=ours.get(name, stock.impl))
            for name, stock in getattr(arithmetic_ops, table).items()
        }
        for table in ("BINOP_REGISTRY", "UNARYOP_REGISTRY")
    }
    stock_static = ast2hir._call_static_eval

    def static(expression: ast.expr, kind: Any, context: Any, **options: Any) -> Any:
        context.frozen_globals = {**context.frozen_globals, _POWER: power}
        rewritten = ast.fix_missing_locations(_PowersAsCalls().visit(copy.deepcopy(expression)))
        return stock_static(rewritten, kind, context, **options)

    with (
        compiler_lock(),
        swapped(arithmetic_ops, **tables),
        swapped(ast2hir, _call_static_eval=static),
    ):
        yield calls


def _as_float(number: float) -> float:
    """Logarithms take integers that no float can hold. No client will agree with such a call."""
    try:
        return float(number)
    except OverflowError:
        return float("nan")


class _PowersAsCalls(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        call = ast.Call(ast.Name(_POWER, ast.Load()), [node.left, node.right], [])
        return ast.copy_location(call, node)
