"""The text of a def statement, its tree, and the names that it takes from outside."""

import ast
import contextlib
import functools
import inspect
import os
import threading

from cukiln_compilers.cutile.adapter.compiler_lock import compiler_lock
from cukiln_compilers.cutile.adapter.scopes import free_names

# Python's parser fails if two threads are inside it, as a garbage collection there can bring about.
_parsing = threading.RLock()
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


def text_of_definition(lines: list[str], start: int) -> str:
    """That which begins at `lines[start]`, perhaps with decorators.

    cuda-tile tokenizes to find the end, which would be a quarter of a hit. A def that parses by
    itself, and is followed by code that is indented no deeper, ends at that same statement.
    """
    with contextlib.suppress(SyntaxError):
        parse_definition(text := "".join(lines[start : _end_by_indentation(lines, start)]))
        return text
    return "".join(inspect.getblock(lines[start:]))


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
def parse_definition(text: str) -> tuple[ast.FunctionDef, frozenset[str]]:
    """Takes a def at any indentation."""
    with compiler_lock(), _parsing:  # cuda-tile parses under its own lock
        parsed = ast.parse("if True:\n " + " ".join(split_lines(text)))
    match parsed.body:
        case [ast.If(body=[ast.FunctionDef() as definition])]:
            return definition, free_names(definition)
    raise SyntaxError("the source is not a def statement")


def split_lines(text: str) -> list[str]:
    # str.splitlines would also break at a form feed or U+2028, which Python's parser does not.
    return [line + "\n" for line in text.removesuffix("\n").split("\n")]
