"""Works out every header name that macros could produce.

`#if` is not obeyed, so each macro is tried with each of its definitions, and with none.
"""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cukiln_compilers.nvrtc.tree import cannot_travel

_COMMENT_OR_TOKEN = re.compile(
    r"""/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
    r"|\.?\d(?:[eEpP][+-]|[\w.])*|[\w$\x80-\xff]+|##|%:%:|%:|\.\.\.|\S)",
    re.DOTALL,
)
_HEAD = re.compile(r"(?:\s|/\*.*?\*/)*([\w$\x80-\xff]+)(?:\(([^)]*)\))?", re.DOTALL)
_QUESTIONS = ("__has_include", "__has_include_next")
# `##` can paste `__has_include` together, and one of two parts is then at least this long.
_PART_LENGTH = 5
_PART_OF_A_QUESTION = re.compile(
    "|".join(
        _QUESTIONS[0][at : at + _PART_LENGTH] for at in range(len(_QUESTIONS[0]) - _PART_LENGTH + 1)
    )
)
_STRINGIZE, _PASTE = ("#", "%:"), ("##", "%:%:")
# Their values differ between the real folders and the copy, or are not worked out here.
_NOT_FOLLOWED = ("__FILE__", "__BASE_FILE__", "__VA_OPT__")
_LEAVES_THE_FOLDERS = re.compile(r'(?:^|["<(,])((?:\.\.)?/[\w.][^"<>(),]*)')
_MAX_STEPS = 200_000


class HeaderName(NamedTuple):
    text: str
    # If not, it was put together from tokens. It may then hold spaces, or the value of a macro of
    # NVRTC's own, such as __CUDA_ARCH__.
    is_exact: bool


class _Macro(NamedTuple):
    parameters: tuple[str, ...] | None
    is_variadic: bool
    body: tuple[str, ...]


class _Token(NamedTuple):
    text: str
    hidden: frozenset[str] = frozenset()  # the macros that it came from, which it cannot call


class _Undecided(Exception):
    """The expansion has met a macro for which no definition has been chosen yet."""


def may_ask_about_headers(texts: Iterable[str]) -> bool:
    """Says quickly whether the texts may use `__has_include`, before any macro is read."""
    return bool(_PART_OF_A_QUESTION.search("\n".join(texts)))


class Macros:
    def __init__(self, definitions: Iterable[str]) -> None:
        self._macros: dict[str, set[_Macro]] = defaultdict(set)
        for definition in definitions:
            if head := _HEAD.match(definition):
                self._macros[head[1]].add(_macro(head[2], definition[head.end() :]))
        self._asking = self._find_asking_macros()
        self._chosen: dict[str, _Macro | None] = {}
        self._steps = 0

    def included_by(self, operand: str) -> Iterator[HeaderName]:
        """Yields each name that `operand`, which is what follows `#include`, may expand to."""
        for tokens in self._expansions(operand):
            yield from self._header_names(tokens)

    def asked_about_by(self, condition: str) -> Iterator[HeaderName]:
        """Yields the names that `__has_include` could get through macros in this `#if`."""
        words = _tokenize(condition)
        if not any(self._may_ask(word, words[at + 1 :]) for at, word in enumerate(words)):
            return
        for tokens in self._expansions(condition):
            for at, token in enumerate(tokens):
                if token in _QUESTIONS and tokens[at + 1 : at + 2] == ["("]:
                    yield from self._header_names(tokens[at + 2 :])

    def _may_ask(self, word: str, following: list[str]) -> bool:
        if word in _QUESTIONS:
            return following[:1] == ["("] and not "".join(following[1:2]).startswith(('"', "<"))
        return word in self._asking or _is_part_of_a_question(word)

    def _find_asking_macros(self) -> set[str]:
        users = defaultdict(set)
        for name, macros in self._macros.items():
            for word in (word for macro in macros for word in macro.body):
                users[word].add(name)
        asking: set[str] = set()
        waiting = list(filter(_is_part_of_a_question, users))
        while waiting:
            waiting += (new := users[waiting.pop()] - asking)
            asking |= new
        return asking

    def _header_names(self, tokens: list[str]) -> Iterator[HeaderName]:
        first, text = "".join(tokens[:1]), "".join(tokens)
        if not first.startswith('"') and self._calls_the_toolkit(tokens):
            yield from self._paths_in_macros()
        if first.startswith('"'):
            yield HeaderName(first[1:-1], is_exact=True)
        elif first.startswith("<"):
            yield HeaderName(text[1:].partition(">")[0], is_exact=False)
        elif first not in self._macros and tokens[1:2] == ["("]:
            # A macro of the toolkit's may make a name of any of its arguments.
            for argument in re.split("[(),]", text)[1:]:
                yield HeaderName(argument.strip('"<>'), is_exact=False)

    def _calls_the_toolkit(self, tokens: list[str]) -> bool:
        operand = tokens[: tokens.index(">")] if tokens[:1] == ["<"] and ">" in tokens else tokens
        return any(
            word.isidentifier() and word not in self._macros and following == "("
            for word, following in itertools.pairwise(operand)
        )

    def _paths_in_macros(self) -> Iterator[HeaderName]:
        """Yields the paths in any macro's body that leave the include folders.

        A macro of the toolkit's may paste the name of any other together, and so call it.
        """
        for macro in itertools.chain.from_iterable(self._macros.values()):
            for path in _LEAVES_THE_FOLDERS.findall("".join(macro.body)):
                yield HeaderName(path, is_exact=False)

    def _expansions(self, text: str) -> Iterator[list[str]]:
        tokens = [_Token(word) for word in _tokenize(text)]
        choices: list[dict[str, _Macro | None]] = [{}]
        while choices:
            self._chosen = chosen = choices.pop()
            try:
                expanded = self._expand(tokens)
            except _Undecided as undecided:
                [name] = undecided.args
                choices += [chosen | {name: macro} for macro in (None, *self._macros[name])]
            else:
                yield [token.text for token in expanded]

    def _expand(self, tokens: list[_Token]) -> list[_Token]:
        done, waiting = [], deque(tokens)
        while waiting:
            token = waiting.popleft()
            macro, hidden = self._definition_of(token), token.hidden
            is_called = bool(waiting) and waiting[0].text == "("
            if not macro or (macro.parameters is not None and not is_called):
                done.append(token)
                continue
            arguments: dict[str, list[_Token]] = {}
            if macro.parameters is not None:
                arguments, closing = _take_arguments(macro, waiting)
                hidden &= closing.hidden
            for made in reversed(self._substitute(macro, arguments)):
                waiting.appendleft(_Token(made.text, made.hidden | hidden | {token.text}))
        return done

    def _definition_of(self, token: _Token) -> _Macro | None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise cannot_travel("macros could name an include in too many ways")
        if token.text in _NOT_FOLLOWED:
            raise cannot_travel(f"a macro names an include by way of {token.text}")
        if token.text in token.hidden or token.text not in self._macros:
            return None
        if token.text not in self._chosen:
            raise _Undecided(token.text)
        return self._chosen[token.text]

    def _substitute(self, macro: _Macro, arguments: dict[str, list[_Token]]) -> list[_Token]:
        made: list[_Token] = []
        body, is_pasting = deque(macro.body), False
        while body:
            if (word := body.popleft()) in _PASTE:
                is_pasting = bool(made)
                continue
            if word in _STRINGIZE and body and body[0] in arguments:
                # In brackets, since it is no more exact than a name that is spelt so.
                piece = [_Token(f"<{''.join(each.text for each in arguments[body.popleft()])}>")]
            elif word not in arguments:
                piece = [_Token(word)]
            elif is_pasting or (body and body[0] in _PASTE):
                piece = arguments[word] or [_Token("")]
            else:
                piece = self._expand(arguments[word])
            if is_pasting:
                piece = [_Token(made.pop().text + piece[0].text), *piece[1:]]
            made += piece
            is_pasting = False
        return [token for token in made if token.text]


def _macro(parameters: str | None, body: str) -> _Macro:
    if parameters is None:
        return _Macro(None, False, tuple(_tokenize(body)))
    words = _tokenize(parameters)
    names = [word for word in words if word not in (",", "...")]
    if words[-1:] == ["..."] and words[-2:-1] in ([], [","]):
        names.append("__VA_ARGS__")
    return _Macro(tuple(names), "..." in words, tuple(_tokenize(body)))


def _take_arguments(macro: _Macro, tokens: deque[_Token]) -> tuple[dict[str, list[_Token]], _Token]:
    """Removes them, with their parentheses, from `tokens`. Also gives the closing one."""
    names = macro.parameters or ()
    arguments: list[list[_Token]] = [[]]
    token, depth = tokens.popleft(), 1
    while tokens:
        token = tokens.popleft()
        depth += {"(": 1, ")": -1}.get(token.text, 0)
        if depth == 0:
            break
        takes_the_rest = macro.is_variadic and len(arguments) == len(names)
        if token.text == "," and depth == 1 and not takes_the_rest:
            arguments.append([])
        else:
            arguments[-1].append(token)
    return {name: [] for name in names} | dict(zip(names, arguments, strict=False)), token


def _tokenize(text: str) -> list[str]:
    return list(filter(None, _COMMENT_OR_TOKEN.findall(text)))


def _is_part_of_a_question(word: str) -> bool:
    return len(word) >= _PART_LENGTH and word in _QUESTIONS[-1]
