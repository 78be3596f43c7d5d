"""Puts our functions in the place of Triton's, until cuKiln is uninstalled."""

import contextlib
from typing import Any


def replace(owner: Any, name: str, ours: Any, undo: contextlib.ExitStack) -> None:
    theirs = getattr(owner, name)
    setattr(owner, name, ours)
    undo.callback(setattr, owner, name, theirs)
