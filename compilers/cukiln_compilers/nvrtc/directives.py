"""Finds the preprocessor's directives in a text, without obeying `#if` or comments.

So it may find too many, and never too few. Texts hold one character for each byte.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_GAP = r"(?:[ \t\f\v]|/\*.*?\*/)*"
_HEADER_NAME = re.compile(rf'{_GAP}(?:"([^"\n]*)"|<([^>\n]*)>)', re.DOTALL)
_HAS_INCLUDE = re.compile(rf"__has_include(?:_next)?{_GAP}\(", re.DOTALL)
_DIRECTIVE = re.compile(rf"(?:#|%:|\?\?=)(?={_GAP}(\w+))", re.DOTALL)
_REST_OF_LINE = re.compile(r'(?:[^"/\n]+|"(?:\\.|[^"\\\n])*"|/\*.*?\*/|//[^\n]*|[^\n])*', re.DOTALL)
# Whether a trigraph or a trailing space continues a line depends on NVRTC's flags.
_CONTINUATIONS = (r"(?:\\|\?\?/)[ \t]*\n", r"\\[ \t]*\n", r"\\\n")


class Include(NamedTuple):
    """An `#include`, or a question whether one would succeed."""

    name: str
    is_quoted: bool


class Directives(NamedTuple):
    includes: list[Include]
    computed_includes: list[str]  # what follows each `#include` that a macro completes
    has_computed_question: bool  # a `__has_include` that a macro completes
    definitions: list[str]  # what follows each `#define`
    conditions: list[str]  # what follows each `#if` or `#elif`


def read_directives(text: str) -> Directives:
    found = Directives([], [], False, [], [])
    for joined in with_lines_joined(text):
        for word, start in _directives_in(joined):
            if word in ("include", "include_next"):
                if include := _include_at(joined, start):
                    found.includes.append(include)
                else:
                    found.computed_includes.append(_rest_of_line(joined, start))
            elif word == "define":
                found.definitions.append(_rest_of_line(joined, start))
            elif word in ("if", "elif"):
                found.conditions.append(_rest_of_line(joined, start))
        for question in _HAS_INCLUDE.finditer(joined):
            if include := _include_at(joined, question.end()):
                found.includes.append(include)
            else:
                found = found._replace(has_computed_question=True)
    return found


def with_lines_joined(text: str) -> list[str]:
    """Gives the text in each way in which the preprocessor might join its continued lines."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    is_ambiguous = "??/" in text or "\\ " in text or "\\\t" in text
    patterns = _CONTINUATIONS if is_ambiguous else _CONTINUATIONS[-1:]
    return list(dict.fromkeys(re.sub(pattern, "", text) for pattern in patterns))


def _directives_in(text: str) -> Iterator[tuple[str, int]]:
    """Yields the word of each directive, and the position at which that word ends."""
    for found in _DIRECTIVE.finditer(text):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()].rstrip(" \t\f\v")
        if not before or before.endswith("*/"):
            yield found[1], found.end(1)


def _include_at(text: str, start: int) -> Include | None:
    found = _HEADER_NAME.match(text, start)
    return found and Include(found[1] or found[2] or "", is_quoted=found[1] is not None)


def _rest_of_line(text: str, start: int) -> str:
    found = _REST_OF_LINE.match(text, start)
    assert found
    return found[0]
