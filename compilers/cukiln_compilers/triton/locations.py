"""The source files that Triton's IR and PTX name."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

# MLIR writes a quote inside a string as \22, so every quote begins or ends one.
_STRING = re.compile(r'"([^"]*)"(:\d+:\d+)?')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
# Not a name with an escape in it: ptxas does not decode those, and so finds no such file.
_FILE_DIRECTIVE = re.compile(r'(\.file\s+\d+\s+"([^"\\\n]*)")[^\n]*')
_LOOP_VARIABLE = re.compile(r"%[\w.$-]+ = (?!scf\.)")
_ANY_TIME_AND_SIZE = (1, 1)


def with_renamed_files(ir: str, rename: Callable[[str], str]) -> str:
    renamed: dict[str, str] = {}

    def replace(string: re.Match[str]) -> str:
        escaped, place = string.groups()
        if not place:
            return string[0]
        if escaped not in renamed:
            renamed[escaped] = _escape(rename(_unescape(escaped)))
        return f'"{renamed[escaped]}"{place}'

    return _STRING.sub(replace, ir)


def without_locations(ir: str) -> str:
    return _STRING.sub(lambda string: "" if string[2] else string[0], ir)


def has_unnamed_places(ir: str) -> bool:
    """Says whether the IR has a loop.

    The text does not say where a loop's variables are from. They get their place in the text.
    """
    return "scf.for" in ir or "scf.while" in ir


def shows_the_text(ptx: str, ir: str) -> bool:
    """Says whether such a place has reached the PTX."""
    if not has_unnamed_places(ir):
        return False
    unnamed = (
        f"{number} {variable.start() + 1}"
        for number, line in enumerate(ir.split("\n"), 1)
        if has_unnamed_places(line)
        for variable in _LOOP_VARIABLE.finditer(line)
    )
    # The kernel may have something at the very same place.
    suspects = "|".join(each for each in unnamed if f'":{each.replace(" ", ":")})' not in ir)
    return bool(suspects and re.search(rf"\.loc\s+\d+ (?:{suspects})\b", ptx))


def with_pinned_files(ptx: str, files: Mapping[str, Sequence[int]]) -> str:
    """Gives each source file in the PTX a fixed time and size.

    Otherwise ptxas would write into the cubin those of whatever has such a name here.
    """

    def pin(directive: re.Match[str]) -> str:
        time, size = files.get(directive[2], _ANY_TIME_AND_SIZE)
        return f"{directive[1]}, {time}, {size}"

    return _FILE_DIRECTIVE.sub(pin, ptx)


def _unescape(text: str) -> str:
    def byte_of(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return os.fsdecode(_ESCAPE.sub(byte_of, text.encode()))


def _escape(path: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda byte: b"\\%02X" % byte[0][0], os.fsencode(path)).decode()
