"""Puts our functions in the place of a framework's, until cuKiln is uninstalled."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


def replace(owner: Any, name: str, ours: Any, undo: contextlib.ExitStack) -> None:
    """Sets an attribute of a module, class or object, and has `undo` put the old value back."""
    # The namespace comes first, since a static method must stay one.
    theirs = getattr(owner, "__dict__", {}).get(name) or getattr(owner, name)
    setattr(owner, name, ours)
    undo.callback(setattr, owner, name, theirs)


def wrap(owner: Any, name: str, ours: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Has `ours` called in a function's place, with that function and then its arguments."""
    theirs = vars(owner)[name]
    kind = type(theirs) if isinstance(theirs, staticmethod | classmethod) else None
    stock = theirs.__func__ if kind else theirs

    @functools.wraps(stock)
    def hook(*given: Any, **named: Any) -> Any:
        return ours(stock, *given, **named)

    replace(owner, name, kind(hook) if kind else hook, undo)
