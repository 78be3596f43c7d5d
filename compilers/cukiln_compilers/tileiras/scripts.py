"""Reads a script that stands in for a compiler, to see whether it always runs the same one.

Only a shell script of a plain form passes. What any other runs is not known until it has run.
"""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from cukiln_compilers.variables import TOOLKIT_ROOTS

_SHELL = re.compile(r"\s*\S*/(env\s+)?(a|ba|da|k|z)?sh(\s+-[eux]+)?\s*")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_ALL_ARGUMENTS = re.compile(r"\$\{?[@*]\}?|\$\{1\+\$@\}")
_REDIRECTION = re.compile(r"\d?>>?(.*)")
_NOT_LITERAL = re.compile(r"[$`~*?]")
_SEPARATORS = "();|&\n"
_BRANCHES = frozenset({"if", "elif", "case", "while", "until", "for", "&&", "||"})
_KEYWORDS = (_BRANCHES - {"case", "for"}) | {"then", "else", "do", "{", "!"}
_ONLY_LOOK = frozenset({"case", "for", "echo", "printf", "[", "[[", "test"})
# They run the rest of their line, after options and numbers.
_PREFIXES = frozenset(
    {"command", "env", "exec", "ionice", "nice", "nohup", "numactl", "prlimit", "stdbuf"}
    | {"taskset", "time", "timeout"}
)
# They bring in settings from elsewhere, or change the arguments.
_OPAQUE = frozenset({".", "source", "eval", "module", "shift", "alias", "declare", "typeset"})
# A script may extend these without choosing anything.
_SEARCH_PATHS = re.compile(r"\$\{?(LD_LIBRARY_)?PATH\b(:?[-+][^}]*)?\}?")


class Launch(NamedTuple):
    program: str
    toolkit_root: str | None  # if the script sets one


def launch_in(script: str) -> Launch | None:
    """Gives the one program that always gets a script's arguments, or None.

    `script` follows `#!`.
    """
    interpreter, _, body = script.partition("\n")
    try:
        words = [*_words(body)]
    except ValueError:  # a quote that does not end
        return None
    if not _SHELL.fullmatch(interpreter):
        return None
    values: dict[str, str | None] = {}
    exported: set[str] = set()
    launches: set[tuple[str, ...]] = set()
    # What is set before the first branch is sure to be set.
    first_branch = next((at for at, word in enumerate(words) if word in _BRANCHES), len(words))
    sure = [*_commands(words[:first_branch])]
    for number, command in enumerate([*sure, *_commands(words[first_branch:])]):
        name, *arguments = command
        if name in _OPAQUE or (name == "set" and not _sets_only_options(arguments)):
            return None
        if name in ("export", "unset") and number >= len(sure):
            return None
        if name == "export":
            exported.update(each.partition("=")[0] for each in arguments)
        if name in ("read", "for", "unset"):
            values |= dict.fromkeys(arguments[:1] if name == "for" else arguments)
        elif name == "export" or all(map(_ASSIGNMENT.fullmatch, command)):
            for found in filter(None, map(_ASSIGNMENT.fullmatch, command)):
                is_sure = number < len(sure) and found[1] not in values
                values[found[1]] = _literal(found[2], values) if is_sure else None
        elif name not in _ONLY_LOOK and any(map(_ALL_ARGUMENTS.search, command)):
            launches.add(tuple(_deciding_words(command)))
    passed_on = exported | (values.keys() & TOOLKIT_ROOTS)
    if len(launches) != 1:
        return None
    if any(values.get(name) is None for name in passed_on - {"PATH", "LD_LIBRARY_PATH"}):
        return None
    return _parse_launch(launches.pop(), values)


def _deciding_words(command: list[str]) -> Iterator[str]:
    """Yields a command's words, less `exec` and the files that take its messages or its lock."""
    words = iter(command)
    for word in words:
        if redirection := _REDIRECTION.fullmatch(word):
            if not redirection[1]:
                next(words, None)
        elif word.rpartition("/")[2] == "flock":
            next((each for each in words if not re.match(r"[-\d]", each)), None)
        elif word != "exec":
            yield word


def _parse_launch(command: tuple[str, ...], values: dict[str, str | None]) -> Launch | None:
    words = [_literal(word, values) for word in command if not _ALL_ARGUMENTS.fullmatch(word)]
    settings = dict(values)
    for word in words if None not in words else ():
        assert word is not None
        if found := _ASSIGNMENT.fullmatch(word):
            settings[found[1]] = found[2]
        elif not (word.rpartition("/")[2] in _PREFIXES or re.match(r"[-\d]", word)):
            root = next(filter(None, map(settings.get, TOOLKIT_ROOTS)), None)
            return Launch(word, root) if word.startswith("/") else None
    return None


def _literal(word: str, values: dict[str, str | None]) -> str | None:
    """Expands a word, or gives None if it depends on more than the script's own text."""
    word = _VARIABLE.sub(lambda found: values.get(found[1] or found[2]) or found[0], word)
    is_a_search_path = re.match(r"(LD_LIBRARY_)?PATH=", word)
    rest = _SEARCH_PATHS.sub("", word) if is_a_search_path else word
    return None if _NOT_LITERAL.search(rest) else word


def _sets_only_options(arguments: list[str]) -> bool:
    return all(re.fullmatch(r"[-+][b-z]+|errexit|nounset|pipefail", each) for each in arguments)


def _words(body: str) -> Iterator[str]:
    # The lexer's own comments would take the end of the line with them, and begin inside a word.
    text = re.sub(r"(?m)(^|(?<=\s))#[^'\"\n]*$|^\s*#.*$", "", body).replace("\\\n", "")
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    return (word.strip("\n") or ";" if _is_separator(word) else word for word in lexer)


def _is_separator(word: str) -> bool:
    return bool(word) and not word.strip(_SEPARATORS)


def _commands(words: list[str]) -> Iterator[list[str]]:
    command: list[str] = []
    for word in [*words, ";"]:
        if _is_separator(word):
            yield from [command] if command else []
            command = []
        elif command or word not in _KEYWORDS:
            command.append(word)
