"""How the text of one function uses the names that it takes from outside. Pure syntax."""

import ast
import functools
from dataclasses import dataclass, field

from cukiln_worker.compilers.cutile.snapshot import parse_definition

# Never evaluated by the frontend.
_IGNORED_FIELDS = ("annotation", "returns", "type_params")


@dataclass
class Use:
    """One outside name, or one attribute reached from it by a chain of dots."""

    as_value: bool = False
    calls: list[ast.Call] = field(default_factory=list)
    attributes: dict[str, "Use"] = field(default_factory=dict)


@dataclass
class Uses:
    free_names: frozenset[str]
    names: dict[str, Use] = field(default_factory=dict)
    # An inner scope may bind a name that is free elsewhere in the function.
    bound_names: set[str] = field(default_factory=set)
    has_nested_function: bool = False
    has_format_string: bool = False

    def _visit(self, node: ast.AST, call: ast.Call | None = None) -> None:
        chain = dotted_chain(node)
        if chain and chain[0] in self.free_names:
            use = self.names.setdefault(chain[0], Use())
            for attribute in chain[1:]:
                use = use.attributes.setdefault(attribute, Use())
            use.as_value |= call is None
            use.calls += [call] if call else []
            return
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            self.bound_names.add(node.id)
        elif isinstance(node, ast.arg):
            self.bound_names.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            self.has_nested_function = True
            self.bound_names.add(getattr(node, "name", ""))
        elif isinstance(node, ast.JoinedStr):
            self.has_format_string = True
        for name, content in ast.iter_fields(node):
            for child in content if isinstance(content, list) else (content,):
                if isinstance(child, ast.AST) and name not in _IGNORED_FIELDS:
                    is_callee = isinstance(node, ast.Call) and name == "func"
                    self._visit(child, node if is_callee else None)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def uses_in(text: str) -> Uses:
    """Leaves out decorators and defaults: their results are read from the function object."""
    definition, free_names = parse_definition(text)
    uses = Uses(free_names)
    for statement in definition.body:
        uses._visit(statement)
    return uses


def dotted_chain(node: ast.AST) -> list[str] | None:
    """["a", "b", "c"] for a read of `a.b.c`."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return [node.id, *reversed(attributes)]
    return None
