"""A function as the frontend first saw it: its text on disk, and what its names were bound to.

cuda-tile freezes both at a function's first compile, and reads attributes and containers afresh
each time. Every route compiles from one snapshot, so a key and its cubin cannot drift apart.
"""

import ast
import functools
import inspect
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from cuda.tile._execution import is_function_wrapper
from cuda.tile._passes.ast_util import compute_lexical_scopes

# Through these, a static expression can read a name that the text does not spell.
_INTROSPECTION = frozenset({"globals", "eval", "exec"})


@dataclass(frozen=True, eq=False)
class Snapshot:
    text: str
    file: str
    line: int
    bindings: dict[str, Any]
    # The frontend's first pass over the function, for each way that it was called.
    lowered: dict[Any, Any] = field(default_factory=dict)


class NoSnapshot(Exception):
    """The frontend will fail on this function too, if it reaches it, and say why."""


def unwrap(function: Any) -> Any:
    """The function behind any number of @ct.function."""
    while is_function_wrapper(function):
        function = function.__wrapped__
    return function


# cuda-tile remembers 128 functions, so whatever it would still hold frozen is held here too.
@functools.lru_cache(maxsize=4096)
def snapshot_of(function: FunctionType) -> Snapshot:
    try:
        lines, start = inspect.findsource(function)
        text = "".join(inspect.getblock(lines[start:]))
        _, free_names = parse_definition(text)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells}
    except Exception as error:
        raise NoSnapshot(f"{type(error).__name__}: {error}") from error
    visible = function.__builtins__ | function.__globals__ | closure
    if not free_names & _INTROSPECTION:
        # Holding every global would keep a notebook's tensors alive.
        visible = {name: visible[name] for name in free_names & visible.keys()}
    return Snapshot(text, inspect.getfile(function), start + 1, visible)


@functools.lru_cache(maxsize=256)
def parse_definition(text: str) -> tuple[ast.FunctionDef, frozenset[str]]:
    """The tree of a def at any indentation, and the names that it takes from outside."""
    match ast.parse("if True:\n " + " ".join(split_lines(text))).body:
        case [ast.If(body=[ast.FunctionDef() as definition])]:
            scopes = [scope.function_info for scope in compute_lexical_scopes(definition).values()]
            declared = (scope.explicit_globals for scope in scopes)
            return definition, frozenset(scopes[0].unresolved_free_names.union(*declared))
    raise SyntaxError("the source is not a def statement")


def split_lines(text: str) -> list[str]:
    # str.splitlines would also break at a form feed or U+2028, which Python's parser does not.
    return [line + "\n" for line in text.removesuffix("\n").split("\n")]
