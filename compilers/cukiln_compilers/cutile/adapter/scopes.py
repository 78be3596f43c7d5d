"""The names that the frontend may look up outside a function. One too many does no harm.

cuda-tile's own analysis takes an eighth of a hit to import and run. A test holds the two equal.
"""

import ast
from collections.abc import Iterable

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
_LEAF_FIELDS = frozenset({"ctx", "op", "ops"})


def free_names(definition: ast.FunctionDef) -> frozenset[str]:
    declared_global: set[str] = set()
    return frozenset(_Scope(declared_global).free_in_function(definition) | declared_global)


def children(node: ast.AST, skipped: frozenset[str] = _LEAF_FIELDS) -> list[ast.AST]:
    """As `ast.iter_child_nodes`, in half the time."""
    found: list[ast.AST] = []
    for name in node._fields:
        if name not in skipped:
            if isinstance(content := getattr(node, name), ast.AST):
                found.append(content)
            elif isinstance(content, list):
                found += [item for item in content if isinstance(item, ast.AST)]
    return found


class _Scope:
    def __init__(self, declared_global: set[str]) -> None:
        self._declared_global = declared_global
        self._loaded: set[str] = set()
        self._stored: set[str] = set()
        self._nonlocal: set[str] = set()

    def free_in_function(self, function: ast.FunctionDef | ast.Lambda) -> set[str]:
        self._stored = {node.arg for node in children(function.args) if isinstance(node, ast.arg)}
        self._visit(function.body if isinstance(function.body, list) else [function.body])
        return self._loaded - (self._stored - self._nonlocal)

    def _visit(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            if isinstance(node, ast.Name):
                (self._loaded if isinstance(node.ctx, ast.Load) else self._stored).add(node.id)
            elif isinstance(node, (ast.FunctionDef, ast.Lambda)):
                self._stored.add(getattr(node, "name", ""))
                self._visit(children(node, frozenset({"body"})))
                self._loaded |= _Scope(self._declared_global).free_in_function(node)
            elif isinstance(node, _COMPREHENSIONS):
                self._visit([node.generators[0].iter])  # the one part that is evaluated outside
                targets, whole = _Scope(self._declared_global), _Scope(self._declared_global)
                targets._visit(generator.target for generator in node.generators)
                whole._visit(children(node))
                self._loaded |= whole._loaded - targets._stored
            elif isinstance(node, ast.Global):
                self._declared_global.update(node.names)
            elif isinstance(node, ast.Nonlocal):
                self._nonlocal.update(node.names)
            elif not isinstance(node, (ast.Constant, ast.ClassDef, ast.AsyncFunctionDef)):
                self._visit(children(node))
