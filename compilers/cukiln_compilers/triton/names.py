"""Finds the names that a function may read from outside itself. It may find more, never fewer."""

import ast
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_LOADS_OF_A_NAME = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_LOADS_OF_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
# These reach or change something by another way than a name and its attributes.
_UNFOLLOWED = (
    *("IMPORT_", "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "DELETE_DEREF"),
    *("LOAD_BUILD_CLASS", "LOAD_FROM_DICT", "LOAD_LOCALS", "MATCH_CLASS"),
)
_UNFOLLOWED_NODES = (
    *(ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal, ast.Delete, ast.Match),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.Try),
)
_BLOCKS = ("body", "orelse")
_SINGLETONS = (type(None), bool)
_UNKNOWN_IDENTITY = "`is` with a computed value"


class Names(NamedTuple):
    dotted: list[str]  # each name, with the attributes that are read straight from it
    attributes: list[str]  # those that are read from anything else
    after_is: list[str]  # the dotted names that stand on the right of `is` or `is not`
    obstacle: str = ""  # what it does that these three cannot show


def in_source(text: str) -> Names:
    """Reads the text of a `@jit` function, which Triton's frontend interprets.

    Unlike Python, the frontend looks for a name outside the function until it has been assigned.
    """
    [function] = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    walk, parameters = _Walk(), function.args
    walk.read([parameters], set())
    walk.block(function.body, {each.arg for each in parameters.args})
    if any(each.partition(".")[0] in walk.variables for each in walk.after_is):
        walk.obstacle = _UNKNOWN_IDENTITY
    return Names(sorted(walk.dotted), sorted(walk.attributes), sorted(walk.after_is), walk.obstacle)


class _Walk:
    def __init__(self) -> None:
        self.dotted: set[str] = set()
        self.attributes: set[str] = set()
        self.after_is: set[str] = set()
        self.variables: set[str] = set()  # all that it assigns, on any path
        self.obstacle = ""

    def block(self, statements: list[ast.stmt], assigned: set[str]) -> None:
        """Reads a block's statements. What a branch or a loop assigns does not count after it."""
        for statement in statements:
            if isinstance(statement, _UNFOLLOWED_NODES):
                self.obstacle = type(statement).__name__
                return
            fields = vars(statement)
            self.read([each for name, each in fields.items() if name not in _BLOCKS], assigned)
            if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
                self.read([ast.Name(statement.target.id, ast.Load())], assigned)
            if "body" in fields:
                variables = _targets(statement.target) if isinstance(statement, ast.For) else ()
                self.block(fields["body"], {*assigned, *variables})
                self.block(fields.get("orelse", []), {*assigned})
            elif isinstance(statement, ast.Assign):
                assigned.update(_targets(statement.targets[0]))
            elif isinstance(statement, ast.AnnAssign) and statement.value:
                assigned.update(_targets(statement.target))

    def read(self, waiting: list[Any], assigned: set[str]) -> None:
        # One flat loop with the commonest kinds first, since a new machine waits for it.
        while waiting:
            if (kind := type(node := waiting.pop())) is ast.Name:
                if type(node.ctx) is not ast.Load:
                    self.variables.add(node.id)
                elif node.id not in assigned:
                    self.dotted.add(node.id)
            elif kind is ast.BinOp:
                waiting += node.left, node.right
            elif kind is ast.Attribute:
                self._read_attributes(node, assigned, waiting)
            elif kind is list:
                waiting += node
            elif kind is ast.Lambda:
                self.obstacle = "Lambda"
            elif kind is not ast.Constant and isinstance(node, ast.AST):
                waiting += map(vars(node).get, node._fields)
                if type(node) is ast.Compare:
                    self._note_identities(node, assigned)

    def _read_attributes(self, node: ast.expr, assigned: set[str], waiting: list[Any]) -> None:
        attributes: list[str] = []
        while type(node) is ast.Attribute:
            attributes.insert(0, node.attr)
            node = node.value
        if type(node) is ast.Name and node.id not in assigned:
            self.dotted.add(".".join([node.id, *attributes]))
        else:
            self.attributes.update(attributes)
            waiting.append(node)

    def _note_identities(self, comparison: ast.Compare, assigned: set[str]) -> None:
        for operator, right in zip(comparison.ops, comparison.comparators, strict=True):
            is_singleton = type(right) is ast.Constant and type(right.value) in _SINGLETONS
            if is_singleton or type(operator) not in (ast.Is, ast.IsNot):
                continue
            parts = (dotted := ast.unparse(right)).split(".")
            if all(map(str.isidentifier, parts)) and parts[0] not in assigned:
                self.after_is.add(dotted)
            else:
                self.obstacle = _UNKNOWN_IDENTITY


def _targets(target: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Tuple):
        for each in target.elts:
            yield from _targets(each)


@functools.lru_cache(maxsize=1024)
def in_code(code: CodeType) -> Names:
    """Reads the code of a function that Python runs, such as a `@constexpr_function`."""
    dotted: list[str] = []
    attributes: set[str] = set()
    after_is: set[str] = set()
    for inner in _with_nested(code):
        # These two say what the step before has left on the stack.
        is_in_a_name = is_singleton = False
        for step in dis.get_instructions(inner):
            if step.is_jump_target:
                is_in_a_name = is_singleton = False
            if step.opname == "EXTENDED_ARG":
                continue
            is_enclosed = step.opname.endswith("_DEREF") and step.argval in code.co_freevars
            is_shadowed = step.opname == "LOAD_GLOBAL" and step.argval in code.co_freevars
            is_changed = is_enclosed and step.opname != "LOAD_DEREF"
            if step.opname.startswith(_UNFOLLOWED) or is_changed or is_shadowed:
                return Names([], [], [], step.opname)
            if step.opname == "IS_OP" and not is_singleton:
                if not is_in_a_name:
                    return Names([], [], [], _UNKNOWN_IDENTITY)
                after_is.add(dotted[-1])
            is_singleton = step.opname == "LOAD_CONST" and type(step.argval) in _SINGLETONS
            if step.opname in _LOADS_OF_A_NAME and (is_enclosed or step.opname != "LOAD_DEREF"):
                dotted.append(step.argval)
                is_in_a_name = True
            elif step.opname in _LOADS_OF_AN_ATTRIBUTE and is_in_a_name:
                dotted[-1] += f".{step.argval}"
            elif step.opname in _LOADS_OF_AN_ATTRIBUTE:
                attributes.add(step.argval)
            else:
                is_in_a_name = False
    return Names(sorted(set(dotted)), sorted(attributes), sorted(after_is))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)
