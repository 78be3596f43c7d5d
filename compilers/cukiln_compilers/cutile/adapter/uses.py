"""How the text of one function uses the names that it takes from outside. Pure syntax."""

import ast
import functools
from collections import defaultdict

from cukiln_compilers.cutile.adapter.definitions import parse_definition
from cukiln_compilers.cutile.adapter.scopes import children

_NEVER_EVALUATED = ("annotation", "returns", "type_params")
_SKIPPED_FIELDS = frozenset({*_NEVER_EVALUATED, "ctx", "op", "ops"})


class Use:
    """One outside name, or one attribute reached from it by a chain of dots."""

    def __init__(self, as_value: bool = False) -> None:
        self.as_value = as_value
        self.line = 1  # of its first use, counted from the function's first
        self.calls: list[ast.Call] = []
        self.attributes: dict[str, Use] = defaultdict(Use)


class Uses:
    def __init__(self, free_names: frozenset[str]) -> None:
        self.free_names = free_names
        self.names: dict[str, Use] = defaultdict(Use)
        # An inner scope may bind a name that is free elsewhere in the function.
        self.bound_names: set[str] = set()
        self.has_nested_function = False
        self.has_format_string = False

    def _visit(self, node: ast.AST, call: ast.Call | None = None) -> None:
        """`call` is given for its callee."""
        if isinstance(node, (ast.Name, ast.Attribute)):
            if (chain := dotted_chain(node)) and chain[0] in self.free_names:
                self._note_use(chain, call, line_of(node))
            elif isinstance(node, ast.Attribute):
                self._visit(node.value)
            elif not chain:
                self.bound_names.add(node.id)
            return
        if isinstance(node, ast.Constant):
            return
        if isinstance(node, ast.arg):
            self.bound_names.add(node.arg)
        elif isinstance(node, (ast.FunctionDef, ast.Lambda)):
            self.has_nested_function = True
            self.bound_names.add(getattr(node, "name", ""))
        elif isinstance(node, ast.JoinedStr):
            self.has_format_string = True
        for child in children(node, _SKIPPED_FIELDS):
            self._visit(child, node if isinstance(node, ast.Call) and child is node.func else None)

    def _note_use(self, chain: list[str], call: ast.Call | None, line: int) -> None:
        if chain[0] not in self.names:
            self.names[chain[0]].line = line
        use = self.names[chain[0]]
        for attribute in chain[1:]:
            use = use.attributes[attribute]
        use.as_value |= call is None
        use.calls += [call] if call else []


@functools.lru_cache(maxsize=256)
def uses_in(text: str) -> Uses:
    """Leaves out decorators and defaults: their results are read from the function object."""
    definition, free_names = parse_definition(text)
    uses = Uses(free_names)
    for statement in definition.body:
        uses._visit(statement)
    return uses


def line_of(node: ast.expr) -> int:
    return node.lineno - 1  # `parse_definition` puts a line before the text


def dotted_chain(node: ast.AST) -> list[str] | None:
    """["a", "b", "c"] for a read of `a.b.c`."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return [node.id, *reversed(attributes)]
    return None
