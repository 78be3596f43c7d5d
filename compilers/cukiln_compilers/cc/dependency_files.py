"""Reads and writes the make rules in which a compiler lists the files that it has read."""

import os
import re
from collections.abc import Sequence

_NAME = re.compile(r"(?:\\[ #]|[^ \t])+")
_GCCS_COLUMNS, _CLANGS_COLUMNS = 72, 75  # at which each breaks a line


def read_prerequisites(path: str) -> list[str]:
    """Gives the prerequisites of all a file's rules, in order.

    A name that is misread is then not found.
    """
    names = []
    for rule in _text_of(path).replace("\\\n", " ").split("\n"):
        names += _NAME.findall(re.split(r":(?: |$)", rule, maxsplit=1)[-1])
    return [re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names]


def read_linkers_prerequisites(path: str) -> list[str]:
    """Gives the files that the linker has read.

    GNU ld writes one name on each line, and quotes nothing.
    """
    lines = _text_of(path).partition("\n\n")[0].split("\n")[1:]
    return [line.removesuffix(" \\").strip() for line in lines if line]


def rule_of_gcc(targets: Sequence[str], prerequisites: Sequence[str], has_phony: bool) -> str:
    names, text, column = [*map(quoted, prerequisites)], "", 0
    for number, name in enumerate([*targets, *names]):
        if column:
            if column + _width(name) > _GCCS_COLUMNS:
                text, column = text + " \\\n", 0
            text, column = text + " ", column + 1
        name += ":" * (number == len(targets) - 1)
        text, column = text + name, column + _width(name)
    return text + "\n" + "".join(f"{name}:\n" for name in names[1:] if has_phony)


def rule_of_clang(targets: Sequence[str], prerequisites: Sequence[str], has_phony: bool) -> str:
    text, column = targets[0], _width(targets[0])
    for name in targets[1:]:
        if column + _width(name) + 2 > _CLANGS_COLUMNS:
            text, column = text + " \\\n ", 1
        text, column = f"{text} {name}", column + _width(name) + 1
    text, column = text + ":", column + 1
    for name in prerequisites:  # clang measures a name before it quotes it
        if column + _width(name) + 3 > _CLANGS_COLUMNS:
            text, column = text + " \\\n ", 2
        text, column = f"{text} {quoted(name)}", column + _width(name) + 1
    return text + "\n" + "".join(f"{quoted(name)}:\n" for name in prerequisites[1:] if has_phony)


def rule_of_nvcc(targets: Sequence[str], prerequisites: Sequence[str], has_phony: bool) -> str:
    names = [name.replace(" ", "\\ ") for name in prerequisites]
    rule = f"{' '.join(targets)} : " + " \\\n    ".join(names) + "\n"
    return rule + "".join(f"\n{name}:\n" for name in names[1:] if has_phony)


def quoted(name: str) -> str:
    return name.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$")


def _width(name: str) -> int:
    return len(os.fsencode(name))


def _text_of(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())
