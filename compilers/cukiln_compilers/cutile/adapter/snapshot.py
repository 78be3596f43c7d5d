"""A function as the frontend sees it: its text on disk, and what its names are bound to.

cuda-tile freezes both when it first reaches a function, and reads attributes and containers afresh
each time. Every route compiles from one snapshot, so a key and its cubin cannot drift apart.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Iterator
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from cuda.tile._execution import is_function_wrapper

from cukiln_compilers.files import Memo, stamp_of
from cukiln_core.log import pass_on_interrupt

# Through these, a static expression can read a name that the text does not spell.
_INTROSPECTION = frozenset({"globals", "eval", "exec"})
# As many as cuda-tile's own cache holds, so that a function thaws here when it would there.
_MAX_FROZEN = 128
KERNEL_ROLE = "ENTRY_POINT"
# Beside a file's text, its outlines depend on the code that makes them and on Python's parser.
_OUTLINER_STAMP = stamp_of(os.path.join(os.path.dirname(__file__), "definitions.py"))

if TYPE_CHECKING:  # making these classes would take a hit's time

    class Use(TypedDict):
        """One outside name, or one attribute reached from it by a chain of dots."""

        line: int  # of its first use, counted from the function's first
        as_value: bool
        is_called: bool
        attributes: dict[str, "Use"]

    class Outline(TypedDict):
        """What the text of a def says. It holds no value, so it can be kept."""

        line_count: int
        free_names: list[str]
        uses: dict[str, Use]
        has_nested_function: bool
        has_format_string: bool


class Reach(NamedTuple):
    """A function as it is called, and the name of the frontend's mode for that kind of call."""

    function: Any
    role: str = "HELPER_FUNCTION"


class Snapshot:
    def __init__(
        self,
        text: str,
        file: str,
        line: int,
        bindings: dict[str, Any],
        outline: "Outline | None" = None,
    ) -> None:
        """A worker, which captures nothing, gives no outline."""
        self.text, self.file, self.line, self.bindings = text, file, line, bindings
        self.outline = outline
        self.lowered: Any = None  # the result of the frontend's first pass


class NoSnapshot(Exception):
    """The frontend will fail on this function too, if it reaches it, and say why."""


def unwrap(function: Any) -> Any:
    """Gives the function behind any number of @ct.function."""
    while is_function_wrapper(function):
        function = function.__wrapped__
    return function


class Snapshots:
    """The snapshots of one compile. One that the frontend reaches is frozen for later compiles.

    A helper behind a branch that is not taken stays free to change, as it does in cuda-tile.
    """

    def __init__(self, memo: Memo | None = None) -> None:
        self._taken: dict[Reach, Snapshot] = {}
        self._memo = memo if _OUTLINER_STAMP else None  # a frozen program has no such file

    def of(self, reach: Reach) -> Snapshot:
        """Gives a function's frozen snapshot, or takes a new one. Raises NoSnapshot."""
        if reach not in self._taken:
            self._taken[reach] = _frozen.get(reach) or self._take(unwrap(reach.function))
        return self._taken[reach]

    def freeze(self, reach: Reach) -> None:
        _frozen.setdefault(reach, self._taken[reach])
        with contextlib.suppress(KeyError):  # another thread may be evicting too
            _frozen.move_to_end(reach)
            while len(_frozen) > _MAX_FROZEN:
                _frozen.popitem(last=False)

    def _take(self, function: Any) -> Snapshot:
        with _reading_source():
            lines, start = inspect.findsource(function)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            closure = {name: cell.cell_contents for name, cell in cells}
        outline = self._outline(lines, start)
        scopes = function.__builtins__, function.__globals__, closure
        # Holding every global would keep a notebook's tensors alive.
        names = set(outline["free_names"])
        names = names.union(*scopes) if names & _INTROSPECTION else names
        visible = {name: scope[name] for scope in scopes for name in names if name in scope}
        text = "".join(lines[start : start + outline["line_count"]])
        return Snapshot(text, inspect.getfile(function), start + 1, visible, outline)

    def _outline(self, lines: list[str], start: int) -> "Outline":
        """Gives the outline of the def that starts at this line.

        The memo holds those of one file together, by the line that each starts at.
        """
        topic = "outlines", str(_OUTLINER_STAMP), sys.version, _digest_of_file(tuple(lines))
        outlines: dict[str, Outline] = (self._memo and self._memo.metadata(*topic)) or {}
        if str(start) not in outlines:
            from cukiln_compilers.cutile.adapter.definitions import outline_of

            with _reading_source():
                outlines = outlines | {str(start): outline_of(lines, start)}
            if self._memo:
                self._memo.set_metadata(outlines, *topic)
        return outlines[str(start)]


_frozen: OrderedDict[Reach, Snapshot] = OrderedDict()


@functools.lru_cache(maxsize=16)  # or a file would be hashed again for each function in it
def _digest_of_file(lines: tuple[str, ...]) -> str:
    return hashlib.sha256("\0".join(lines).encode(errors="surrogatepass")).hexdigest()


@contextlib.contextmanager
def _reading_source() -> Iterator[None]:
    try:
        yield
    except (AttributeError, OSError, SyntaxError, TokenError, TypeError, ValueError) as error:
        pass_on_interrupt(error)
        raise NoSnapshot(f"{type(error).__name__}: {error}") from error
