"""Finds the names that a source file may look for, and what it reads besides headers.

The compiler lists what it has read, and not what it has looked for in vain. This expands no macro
and evaluates no condition, so it finds more names than the compiler used, and never fewer.
"""

import os
import re
from typing import NamedTuple

from cukiln_compilers.cc import CcReason
from cukiln_core.errors import Fault

_SPACE = rb"[ \t]*+(?:/\*(?s:.*?)\*/[ \t]*+)*+"
_HEADER_NAME = rb'(<[^>\n]+>|"[^"\n]+")'
_INCLUDE = re.compile(rb"#%b(?:include(?:_next)?|import)\b%b%b?" % (_SPACE, _SPACE, _HEADER_NAME))
# A computed include may come to have the name in such a macro, or in its own argument.
_DEFINED_NAME = re.compile(
    rb"#[ \t]*(?:define[ \t]+\w+[ \t]+|include[ \t]+\w+[ \t(]+)" + _HEADER_NAME
)
_COMMENT_OR_TEXT = re.compile(
    rb'//[^\n]*|/\*.*?\*/|(R"(\w*)\(.*?\)\2"|"(?:[^"\\\n]|\\.)*"|(?<!\w)\'(?:[^\'\\\n]|\\.)+\')',
    re.DOTALL,
)
# Few files have any of these, and only those are worth the time of removing their comments.
_RARE_WORDS = (b"has_include", b"__date", b"__time", b"embed", b".inc", b"pch_pre", b"%:", b"c dep")
_CLOCK = re.compile(rb"\b__(DATE|TIME|TIMESTAMP)__\b")
_UNTRACKED = re.compile(
    rb'\.incbin\b|\.include[ \t]*\\?"|#[ \t]*embed\b|\b__has_embed[ \t]*\('
    rb"|\bGCC[ \t]+(pch_preprocess|dependency)\b",
    re.IGNORECASE,
)
# A macro that wraps the test is followed only if it has these words in its own name.
_TEST = re.compile(
    rb"has_include\w*[ \t]*(?:\([ \t]*(?:" + _HEADER_NAME + rb"|(\w+)[ \t]*\))?)?", re.I
)
_DEFINITION = re.compile(rb"[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?")
_CONDITION = re.compile(rb"[ \t]*#[ \t]*(?:el)?if\b")
_IS_DEFINED = re.compile(rb"defined[ \t(]*\w*$")
_OWN_PATH = re.compile(rb"__(?:FILE__|BASE_FILE__|builtin_FILE)")
# The path is passed on whole with its line, in a list of arguments, to a stream or in a text.
_WITH_ITS_LINE = re.compile(
    rb"(?:[(,{\"]|<<)\s*__FILE__\s*"
    rb"""(?:,\s*(?:\w+\s*,\s*)?|<<\s*(?:"[^"]*"|'.')\s*<<\s*|"[^"]*"\s*)"""
    rb"(?:[\w:<>]*\(\s*|\(\w+\)\s*)?__LINE__\b"
    rb"|\b__LINE__\s*,\s*(?:\w+\s*,\s*)?__FILE__\s*[,)}]"
)


class Directives(NamedTuple):
    # Each name has its quotes or angle brackets.
    included: frozenset[str]
    tested: frozenset[str]  # by `__has_include`
    tested_in_macros: frozenset[str]  # those that another file may come to test
    defined: frozenset[str]  # those that a computed include may have
    has_computed_include: bool
    # Whether it uses its own path other than to report a line, so that the path must stay whole.
    uses_its_path: bool
    obstacle: Fault | None


def directives_of(content: bytes) -> Directives:
    text = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content
    text = re.sub(rb"\\[ \t]*\n", b"", text)
    included = _INCLUDE.findall(text)
    lowered, tests, obstacle = text.lower(), _Tests(), None
    if any(word in lowered for word in _RARE_WORDS):
        code = _COMMENT_OR_TEXT.sub(lambda found: found[1] or b" ", text).replace(b"%:", b"#")
        included += _INCLUDE.findall(code)
        obstacle = _obstacle_in(code) or tests.read(code)
    names = frozenset(os.fsdecode(name) for name in included if name)
    tested, in_macros = frozenset(tests.names), frozenset(tests.in_macros)
    defined = frozenset(map(os.fsdecode, _DEFINED_NAME.findall(text)))
    is_computed, uses_its_path = b"" in included, _uses_its_path(text)
    return Directives(names, tested, in_macros, defined, is_computed, uses_its_path, obstacle)


class _Tests:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.in_macros: set[str] = set()

    def read(self, code: bytes) -> Fault | None:
        """Gives a fault if it cannot tell which name is tested."""
        for found in _TEST.finditer(code):
            before = code[code.rfind(b"\n", 0, found.start()) + 1 : found.start()]
            definition = _DEFINITION.match(code, found.start() - len(before))
            name_words = re.findall(rb"\w+", found[1]) if (found[1] or b"")[:1] == b"<" else []
            if found[1] and _parameters_of(definition).isdisjoint(name_words):
                self.names.add(name := os.fsdecode(found[1]))
                self.in_macros.update([name] if definition else [])
            elif found[1] or not _is_harmless(found, before, definition):
                return Fault(CcReason.UNTRACKED_INPUT, "`__has_include` of a macro")
        return None


def _is_harmless(test: re.Match[bytes], before: bytes, definition: re.Match[bytes] | None) -> bool:
    """Says whether a mention of `__has_include` that has no literal name looks for no file."""
    has_argument = b"(" in test[0]
    if not (has_argument or before.endswith(b"__")) or _IS_DEFINED.search(before):
        return True  # it is a plain macro with a like name, or a test for the feature itself
    if not definition:
        return not (has_argument and _CONDITION.match(before))
    if test.start() < definition.end():
        return True
    parameters = _parameters_of(definition)
    return b"has_include" in definition[1].lower() and (not has_argument or test[2] in parameters)


def _parameters_of(definition: re.Match[bytes] | None) -> set[bytes]:
    listed = (definition and definition[2]) or b""
    return {*re.findall(rb"\w+", listed.replace(b"...", b" __VA_ARGS__"))}


def _obstacle_in(code: bytes) -> Fault | None:
    if found := _CLOCK.search(code):
        return Fault(CcReason.CLOCK, found[0].decode())
    if found := _UNTRACKED.search(code):
        return Fault(CcReason.UNTRACKED_INPUT, found[0].decode())
    return None


def _uses_its_path(text: bytes) -> bool:
    if b"source_location" in text:
        return True
    return bool(_OWN_PATH.search(text) and _OWN_PATH.search(_WITH_ITS_LINE.sub(b"", text)))
