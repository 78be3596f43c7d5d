"""Proves that a static expression has the same value in any process.

The frontend gives `static_eval` and its kin to Python's own `eval`, where `hash("a")`, a set's
order or a call to user code would silently differ on a worker.
"""

import ast
import sys
from types import ModuleType
from typing import Any

from cukiln_compilers.cutile.adapter import library
from cukiln_compilers.cutile.adapter.definitions import Uses, dotted_chain

# Not `sum`, whose rounding changed in Python 3.12.
_PURE_BUILTINS = (
    *(abs, all, any, bool, divmod, enumerate, float, int),
    *(len, max, min, range, reversed, tuple, zip),
)
_PURE_ATTRIBUTES = frozenset({"bitwidth", "dtype", "ndim", "shape", "strides"})
_PURE_NODES = (
    *(ast.BoolOp, ast.IfExp, ast.List, ast.Slice, ast.Starred, ast.Subscript, ast.Tuple),
    *(ast.UnaryOp, ast.boolop, ast.cmpop, ast.expr_context, ast.operator, ast.unaryop),
)


def is_pure(node: ast.AST, uses: Uses, bindings: dict[str, Any]) -> bool:
    def all_pure(nodes: Any) -> bool:
        return all(is_pure(inner, uses, bindings) for inner in nodes)

    if isinstance(node, ast.Name) and node.id == "__debug__" and sys.flags.optimize:
        return False  # Python's compiler puts in its own value, and no worker runs with -O
    if (chain := dotted_chain(node)) and chain[0] in uses.free_names:
        return chain[0] not in uses.bound_names and library.is_data(_resolve(chain, bindings))
    match node:
        case ast.Name() | ast.Constant():
            return True
        case ast.Attribute(value=owner, attr=attribute):
            return attribute in _PURE_ATTRIBUTES and all_pure([owner])
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            is_builtin = any(bindings.get(name) is builtin for builtin in _PURE_BUILTINS)
            is_outside = name in uses.free_names and name not in uses.bound_names
            return is_builtin and is_outside and all_pure(arguments)
        case ast.Compare(left=left, ops=operators, comparators=others):
            # Identity does not survive the journey, except None's.
            by_identity = (
                other for op, other in zip(operators, others, strict=True) if _is_identity(op)
            )
            return all(map(_is_none, by_identity)) and all_pure([left, *others])
        case ast.BinOp(left=left, right=right):
            return all_pure([left, right])
    return isinstance(node, _PURE_NODES) and all_pure(ast.iter_child_nodes(node))


def may_format(node: ast.AST) -> bool:
    """Says whether an expression may turn an object into text.

    `text % value` can spell out any object.
    """
    return any(isinstance(inner, ast.Mod) for inner in ast.walk(node))


def _is_identity(operator: ast.cmpop) -> bool:
    return isinstance(operator, ast.Is | ast.IsNot)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _resolve(chain: list[str], bindings: dict[str, Any]) -> object:
    value = bindings.get(chain[0], NotImplemented)
    for attribute in chain[1:]:
        if not isinstance(value, ModuleType | type):
            return value if attribute in _PURE_ATTRIBUTES else NotImplemented
        value = getattr(value, attribute, NotImplemented)
    return value
