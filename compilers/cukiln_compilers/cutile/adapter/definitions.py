"""Parses a def statement, to learn which names it takes from outside and how it uses them.

What this file finds is kept in a memo under this file's own stamp. So it must depend on nothing
but the text and Python's release, and a hit need not import it.
"""

import ast
import contextlib
import functools
import inspect
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from cukiln_compilers.cutile.adapter.versions import compiler_lock
from cukiln_core.values import Json

_COMPREHENSIONS = frozenset({ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp})
_NOT_ENTERED = frozenset({ast.Constant, ast.ClassDef, ast.AsyncFunctionDef})
# These open a scope, move a name to another, or hold an annotation that `Uses` passes over.
_NEEDS_SCOPES = frozenset(
    {"AnnAssign", "AsyncFunctionDef", "ClassDef", "FunctionDef", "Global", "Lambda", "Nonlocal"}
    | {"TypeAlias", *(kind.__name__ for kind in _COMPREHENSIONS)}
)
_LEAF_FIELDS = frozenset({"ctx", "op", "ops"})
_LEAVES_AND_ANNOTATIONS = _LEAF_FIELDS | {"annotation", "returns", "type_params"}

# Python's parser fails if two threads are inside it, as a garbage collection there can bring about.
_parsing = threading.RLock()
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


def outline_of(lines: list[str], start: int) -> Json:
    """Gives all that a capture needs of the def at `lines[start]`, in the shape of `Outline`."""
    block = lines_of_definition(lines, start)
    uses = uses_in("".join(block))
    return {
        "line_count": len(block),
        "free_names": sorted(uses.free_names),
        "uses": uses.names,
        "has_nested_function": uses.has_nested_function,
        "has_format_string": uses.has_format_string,
    }


def lines_of_definition(lines: list[str], start: int) -> list[str]:
    """Gives the def that begins at `lines[start]`, perhaps with decorators.

    cuda-tile tokenizes to find the end, which would be a quarter of a hit. A def that parses by
    itself, and is followed by code that is indented no deeper, ends at that same statement.
    """
    with contextlib.suppress(SyntaxError):
        parse_definition("".join(block := lines[start : _end_by_indentation(lines, start)]))
        return block
    return inspect.getblock(lines[start:])


def _end_by_indentation(lines: list[str], start: int) -> int:
    margin, end, is_past_decorators = _margin_of(lines[start]), start, False
    for number in range(start, len(lines)):
        code = lines[number].lstrip()
        if code and not code.startswith("#"):
            # A closing bracket may stand in the def's own column.
            if (
                is_past_decorators
                and margin.startswith(_margin_of(lines[number]))
                and code[0] != ")"
            ):
                break
            is_past_decorators |= code.startswith("def ")
            end = number + 1
    return end


def _margin_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


@functools.lru_cache(maxsize=256)
def parse_definition(text: str) -> ast.FunctionDef:
    """Takes a def at any indentation."""
    with compiler_lock(), _parsing:  # cuda-tile parses under its own lock
        parsed = ast.parse("if True:\n " + " ".join(split_lines(text)))
    match parsed.body:
        case [ast.If(body=[ast.FunctionDef() as definition])]:
            return definition
    raise SyntaxError("the source is not a def statement")


def split_lines(text: str) -> list[str]:
    # str.splitlines would also break at a form feed or U+2028, which Python's parser does not.
    return [line + "\n" for line in text.removesuffix("\n").split("\n")]


def free_names(definition: ast.FunctionDef) -> frozenset[str]:
    """Gives the names that the frontend may look up outside. One too many does no harm.

    cuda-tile's own analysis takes an eighth of a hit to import and run. A test holds the two equal.
    """
    declared_global: set[str] = set()
    return frozenset(_Scope(declared_global).free_in_function(definition) | declared_global)


class _Scope:
    def __init__(self, declared_global: set[str]) -> None:
        self._declared_global = declared_global
        self._loaded: set[str] = set()
        self._stored: set[str] = set()
        self._nonlocal: set[str] = set()

    def free_in_function(self, function: ast.FunctionDef | ast.Lambda) -> set[str]:
        self._stored = _parameters(function)
        self._visit(function.body if isinstance(function.body, list) else [function.body])
        return self._loaded - (self._stored - self._nonlocal)

    def _visit(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if (kind := type(node)) is ast.Name:
                (self._loaded if type(node.ctx) is ast.Load else self._stored).add(node.id)
            elif kind is ast.FunctionDef or kind is ast.Lambda:
                self._stored.add(getattr(node, "name", ""))
                self._visit(_children(node, frozenset({"body"})))
                self._loaded |= _Scope(self._declared_global).free_in_function(node)
            elif kind in _COMPREHENSIONS:
                self._visit([node.generators[0].iter])  # the one part that is evaluated outside
                targets, whole = _Scope(self._declared_global), _Scope(self._declared_global)
                targets._visit(generator.target for generator in node.generators)
                whole._visit(_children(node))
                self._loaded |= whole._loaded - targets._stored
            elif kind is ast.Global:
                self._declared_global.update(node.names)
            elif kind is ast.Nonlocal:
                self._nonlocal.update(node.names)
            elif kind not in _NOT_ENTERED:
                self._visit(_children(node))


class Uses:
    """How the text of one function uses the names that it takes from outside.

    It leaves out decorators and defaults, whose results are read from the function object.
    """

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.names: dict[str, Json] = {}  # each one's use, in the shape of `Use`
        self.calls: dict[tuple[str, ...], list[ast.Call]] = defaultdict(list)  # by dotted name
        # An inner scope may bind a name that is free elsewhere in the function.
        self.bound_names: set[str] = set()
        self.has_nested_function = False
        self.has_format_string = False
        self._reads: list[tuple[list[str], ast.expr, ast.Call | None]] = []
        self._is_one_scope = True
        for statement in definition.body:
            self._visit(statement)
        if self._is_one_scope:  # as most kernels are, which spares them a second walk
            read = frozenset(chain[0] for chain, _, _ in self._reads)
            self.free_names = read - self.bound_names - _parameters(definition)
        else:
            self.free_names = free_names(definition)
        for chain, node, call in self._reads:
            if chain[0] in self.free_names:
                self._note_use(chain, call, line_of(node))

    def _visit(self, node: Any, call: ast.Call | None = None) -> None:
        """Notes what a node reads and binds. `call` is given if the node is that call's callee."""
        if (kind := type(node)) is ast.Name:
            if type(node.ctx) is ast.Load:
                self._reads.append(([node.id], node, call))
            else:
                self.bound_names.add(node.id)
        elif kind is ast.Attribute:
            if chain := dotted_chain(node):
                self._reads.append((chain, node, call))
            else:
                self._visit(node.value)
        elif kind is ast.Call:
            self._visit(node.func, node)
            for argument in node.args + node.keywords:
                self._visit(argument)
        elif kind is not ast.Constant:
            if kind is ast.arg:
                self.bound_names.add(node.arg)
            elif kind is ast.FunctionDef or kind is ast.Lambda:
                self.has_nested_function = True
                self.bound_names.add(getattr(node, "name", ""))
            elif kind is ast.JoinedStr:
                self.has_format_string = True
            if kind.__name__ in _NEEDS_SCOPES:
                self._is_one_scope = False
            for child in _children(node, _LEAVES_AND_ANNOTATIONS):
                self._visit(child)

    def _note_use(self, chain: list[str], call: ast.Call | None, line: int) -> None:
        uses = self.names
        for name in chain:
            if name not in uses:
                uses[name] = {"line": line, "as_value": False, "is_called": False, "attributes": {}}
            use = uses[name]
            uses = use["attributes"]
        use["is_called" if call else "as_value"] = True
        if call:
            self.calls[tuple(chain)].append(call)


@functools.lru_cache(maxsize=256)
def uses_in(text: str) -> Uses:
    return Uses(parse_definition(text))


def _parameters(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    return {node.arg for node in _children(function.args) if isinstance(node, ast.arg)}


def line_of(node: ast.expr) -> int:
    return node.lineno - 1  # `parse_definition` puts a line before the text


def dotted_chain(node: ast.AST) -> list[str] | None:
    """Gives ["a", "b", "c"] for a read of `a.b.c`, and None for any other node."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return [node.id, *reversed(attributes)]
    return None


def _children(node: ast.AST, skipped: frozenset[str] = _LEAF_FIELDS) -> list[ast.AST]:
    """Does what `ast.iter_child_nodes` does, in half the time."""
    found: list[ast.AST] = []
    for name in node._fields:
        if name not in skipped:
            if isinstance(content := getattr(node, name), ast.AST):
                found.append(content)
            elif isinstance(content, list):
                found += [item for item in content if isinstance(item, ast.AST)]
    return found
