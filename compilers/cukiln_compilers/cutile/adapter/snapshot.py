"""A function as the frontend sees it: its text on disk, and what its names are bound to.

cuda-tile freezes both when it first reaches a function, and reads attributes and containers afresh
each time. Every route compiles from one snapshot, so a key and its cubin cannot drift apart.
"""

import contextlib
import inspect
from collections import OrderedDict
from tokenize import TokenError
from typing import Any, NamedTuple

from cuda.tile._execution import is_function_wrapper

from cukiln_compilers.cutile.adapter.definitions import parse_definition, text_of_definition
from cukiln_core.log import pass_on_interrupt

# Through these, a static expression can read a name that the text does not spell.
_INTROSPECTION = frozenset({"globals", "eval", "exec"})
# As many as cuda-tile's own cache holds, so that a function thaws here when it would there.
_MAX_FROZEN = 128
KERNEL_ROLE = "ENTRY_POINT"


class Reach(NamedTuple):
    """A function as it is called, and the name of the frontend's mode for that kind of call."""

    function: Any
    role: str = "HELPER_FUNCTION"


class Snapshot:
    def __init__(self, text: str, file: str, line: int, bindings: dict[str, Any]) -> None:
        self.text, self.file, self.line, self.bindings = text, file, line, bindings
        self.lowered: Any = None  # the result of the frontend's first pass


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
            while len(_frozen) > _MAX_FROZEN:
                _frozen.popitem(last=False)


_frozen: OrderedDict[Reach, Snapshot] = OrderedDict()


def _take(function: Any) -> Snapshot:
    try:
        lines, start = inspect.findsource(function)
        text = text_of_definition(lines, start)
        _, free_names = parse_definition(text)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells}
    except (AttributeError, OSError, SyntaxError, TokenError, TypeError, ValueError) as error:
        pass_on_interrupt(error)
        raise NoSnapshot(f"{type(error).__name__}: {error}") from error
    scopes = function.__builtins__, function.__globals__, closure
    # Holding every global would keep a notebook's tensors alive.
    names = free_names.union(*scopes) if free_names & _INTROSPECTION else free_names
    visible = {name: scope[name] for scope in scopes for name in names if name in scope}
    return Snapshot(text, inspect.getfile(function), start + 1, visible)
