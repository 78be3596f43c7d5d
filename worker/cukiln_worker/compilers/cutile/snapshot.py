"""A function as the frontend sees it: its text on disk, and what its names are bound to.

cuda-tile freezes both when it first reaches a function, and reads attributes and containers afresh
each time. Every route compiles from one snapshot, so a key and its cubin cannot drift apart.
"""

import ast
import contextlib
import functools
import inspect
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuda.tile._execution import is_function_wrapper

from cukiln_worker.compilers.cutile import releases

# Through these, a static expression can read a name that the text does not spell.
_INTROSPECTION = frozenset({"globals", "eval", "exec"})
# As many as cuda-tile's own cache holds, so that a function thaws here when it would there.
_MOST_FROZEN = 128
KERNEL_ROLE = "ENTRY_POINT"


class Reach(NamedTuple):
    """A function as it is called, and the name of the frontend's mode for that kind of call."""

    function: Any
    role: str = "HELPER_FUNCTION"


@dataclass(eq=False)
class Snapshot:
    text: str
    file: str
    line: int
    bindings: dict[str, Any]
    lowered: Any = None  # the result of the frontend's first pass


class NoSnapshot(Exception):
    """The frontend will fail on this function too, if it reaches it, and say why."""


def unwrap(function: Any) -> Any:
    """The function behind any number of @ct.function."""
    while is_function_wrapper(function):
        function = function.__wrapped__
    return function


class Snapshots:
    """The snapshots of one compile. One that the frontend reaches is frozen for later compiles.

    A helper behind a branch that is not taken stays free to change, as it does in cuda-tile.
    """

    def __init__(self) -> None:
        self._taken: dict[Reach, Snapshot] = {}

    def of(self, reach: Reach) -> Snapshot:
        """Raises NoSnapshot."""
        if reach not in self._taken:
            self._taken[reach] = _frozen.get(reach) or _take(unwrap(reach.function))
        return self._taken[reach]

    def freeze(self, reach: Reach) -> None:
        _frozen.setdefault(reach, self._taken[reach])
        with contextlib.suppress(KeyError):  # another thread may be evicting too
            _frozen.move_to_end(reach)
            while len(_frozen) > _MOST_FROZEN:
                _frozen.popitem(last=False)


_frozen: OrderedDict[Reach, Snapshot] = OrderedDict()


def _take(function: Any) -> Snapshot:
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
            return definition, releases.free_names(definition)
    raise SyntaxError("the source is not a def statement")


def split_lines(text: str) -> list[str]:
    # str.splitlines would also break at a form feed or U+2028, which Python's parser does not.
    return [line + "\n" for line in text.removesuffix("\n").split("\n")]
